"""Every private name of pydevd that the agent uses, as read in debugpy 1.8.23.

On attach the program runs its own copy of debugpy, so `missing` checks the names before any is used. A fork replaces
pydevd's debugger object: nothing here keeps it, and hooks go on its class.
"""

import contextlib
import functools
import importlib
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

_SCHEMA = "_pydevd_bundle._debug_adapter.pydevd_base_schema:BaseSchema"
_FRAMES = "_pydevd_bundle.pydevd_suspended_frames"
_CONSTANTS = "_pydevd_bundle.pydevd_constants"
_COMMANDS = "_pydevd_bundle.pydevd_comm_constants"
_THREAD_INFO = "_pydevd_bundle.pydevd_additional_thread_info:set_additional_thread_info"
_READER = "_pydevd_bundle.pydevd_comm:ReaderThread"
_QUEUED = "_pydevd_bundle.pydevd_comm:InternalThreadCommand"
_PROCESSOR = "_pydevd_bundle.pydevd_process_net_command_json:PyDevJsonCommandProcessor"

AGENT = "tensor features"
STOPS = "tensor breakpoints"
VIEWS = "tensor views"

_NEEDS = {
    AGENT: (
        "pydevd:get_global_debugger",
        "pydevd:send_json_message",
        "pydevd:PYDEV_FILE",
        "pydevd:PyDB.set_suspend",
        "pydevd:PyDB.do_wait_suspend",
        "pydevd:PyDB.on_disconnect",
        "pydevd:PyDB.get_file_type",
        "pydevd:PyDB.in_project_scope",
        "pydevd:PyDB.dont_trace_external_files",
        "pydevd_file_utils:map_file_to_client",
        "pydevd_file_utils:map_file_to_server",
        "_pydevd_bundle.pydevd_api:PyDevdAPI.set_dont_trace_start_end_patterns",
        _PROCESSOR,
        f"{_QUEUED}.do_it",
        f"{_READER}._terminate_on_socket_close",
        f"{_CONSTANTS}:get_current_thread_id",
        f"{_CONSTANTS}:EXCEPTION_TYPE_UNHANDLED",
        f"{_COMMANDS}:CMD_SET_BREAK",
        f"{_COMMANDS}:CMD_SET_FUNCTION_BREAK",
        f"{_SCHEMA}._translate_id_to_dap",
        f"{_SCHEMA}._translate_id_from_dap",
        f"{_FRAMES}:SuspendedFramesManager._get_tracker_for_variable_reference",
        f"{_FRAMES}:_FramesTracker.get_variable",
        f"{_FRAMES}:_FramesTracker._register_variable",
        f"{_FRAMES}:_ObjectVariable.get_child_variable_named",
        f"{_FRAMES}:_ObjectVariable.get_var_data",
    ),
    STOPS: (
        "pydevd:PyDB.notify_thread_created",
        "pydevd:PyDB.enable_tracing",
        "pydevd:PyDB.set_trace_for_frame_and_parents",
        "_pydevd_bundle.pydevd_extension_api:TypeResolveProvider",
        "_pydevd_bundle.pydevd_extension_utils:extensions_of_type",
        _THREAD_INFO,
    ),
    # Used in `views.pydevd_internals`.
    VIEWS: (
        "_pydevd_bundle.pydevd_api:internal_get_variable_json",
        f"{_FRAMES}:_ObjectVariable.get_children_variables",
        f"{_FRAMES}:_ObjectVariable.get_variable_reference",
    ),
}


def _get(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), sys.modules.get(module) or importlib.import_module(module))


def missing() -> dict[str, list[str]]:
    """For each feature that cannot work with this pydevd, the names that it lacks. Needs debugpy installed."""
    if "pydevd" not in sys.modules:
        importlib.import_module("debugpy._vendored.force_pydevd")
    lacking: dict[str, list[str]] = {}
    for feature, names in _NEEDS.items():
        for name in names:
            try:
                _get(name)
            except (ImportError, AttributeError):
                lacking.setdefault(feature, []).append(name)
    return lacking


def _debugger() -> Any:
    return _get("pydevd:get_global_debugger")()


def _wrap(owner: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper(original, self, ...)`."""
    original = getattr(_get(owner), name)
    setattr(_get(owner), name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


# The connection


def send_event(name: str, body: dict[str, Any]) -> None:
    _send({"type": "event", "event": name, "body": body})


def _send(message: dict[str, Any]) -> None:
    _get("pydevd:send_json_message")(message)


def send_without_delay() -> None:
    """pydevd writes header and body apart, so Nagle's algorithm holds each reply 40 ms. Only speed is at stake."""
    with contextlib.suppress(AttributeError, OSError):
        _debugger().writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def answer_failed_requests() -> None:
    """As it comes, pydevd drops the connection when a handler raises, and never answers `exit()` in the console."""

    def answer(original: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
        candidates = (*arguments, *(getattr(owner, "args", None) or ()))
        request = next((each for each in candidates if getattr(each, "type", None) == "request"), None)
        try:
            return original(owner, *arguments)
        except (Exception, SystemExit) as error:
            if request is None:
                raise
            failure = {"success": False, "message": f"{type(error).__name__}: {error}", "body": {}}
            _send({"type": "response", "request_seq": request.seq, "command": request.command, **failure})
            return None

    _wrap(_QUEUED, "do_it", answer)
    for name in dir(_get(_PROCESSOR)):
        if name.startswith("on_") and name.endswith("_request"):
            _wrap(_PROCESSOR, name, answer)


def on_detach(callback: Callable[[], None]) -> None:
    """Calls back when the editor disconnects, before stopped threads resume."""

    def on_disconnect(original: Callable[..., None], debugger: Any) -> None:
        callback()
        original(debugger)

    _wrap("pydevd:PyDB", "on_disconnect", on_disconnect)


def on_connection_lost(callback: Callable[[], None]) -> None:
    """Calls back when debugpy's own adapter has gone, though not when the program is ending anyway."""

    def on_close(original: Callable[..., None], reader: Any) -> None:
        debugger = _debugger()
        if debugger is not None and debugger.reader is reader and not debugger.pydb_disposed:
            callback()
        original(reader)

    _wrap(_READER, "_terminate_on_socket_close", on_close)


# Paths and frames


def to_editor_path(path: str) -> str:
    return str(_get("pydevd_file_utils:map_file_to_client")(path)[0])


def to_program_path(path: str) -> str:
    return str(_get("pydevd_file_utils:map_file_to_server")(path))


def hide_folder(folder: str) -> None:
    """Keeps the files under `folder` out of stacks and steps."""
    current = _debugger().dont_trace_external_files
    starts, ends = getattr(current, "start_patterns", ()), getattr(current, "end_patterns", ())
    if folder not in starts:
        api = _get("_pydevd_bundle.pydevd_api:PyDevdAPI")()
        api.set_dont_trace_start_end_patterns(_debugger(), (*starts, folder), ends)


def is_hidden(frame: FrameType) -> bool:
    """Whether it is pydevd's own, or otherwise never traced."""
    debugger = _debugger()
    return debugger is not None and debugger.get_file_type(frame) == _get("pydevd:PYDEV_FILE")


def is_user_code(frame: FrameType) -> bool:
    debugger = _debugger()
    return debugger is not None and not is_hidden(frame) and bool(debugger.in_project_scope(frame))


# Threads and stops


def mark_as_debugger_thread(thread: threading.Thread) -> None:
    """pydevd then neither lists, traces nor pauses it."""
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)


def is_debugger_thread(thread: threading.Thread) -> bool:
    return bool(getattr(thread, "is_pydev_daemon_thread", False))


def current_thread_id() -> int:
    """As the editor knows it."""
    own = _get(f"{_CONSTANTS}:get_current_thread_id")(threading.current_thread())
    return int(_get(_SCHEMA)._translate_id_to_dap(own))


@dataclass(frozen=True)
class Pause:
    #: Blocks until the editor resumes. If it is not called, the step or pause goes on to the next traced line.
    wait: Callable[[], None]
    #: A step or a pause, as against a breakpoint or an exception.
    is_movable: bool
    exception: BaseException | None
    uncaught: bool


def around_pauses(handle: Callable[[Pause], None]) -> None:
    """Calls `handle` on each thread that stops, for whatever reason."""
    breakpoints = (_get(f"{_COMMANDS}:CMD_SET_BREAK"), _get(f"{_COMMANDS}:CMD_SET_FUNCTION_BREAK"))
    ending_steps: dict[int, Callable[[], None]] = {}

    def set_suspend(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        mark = functools.partial(original, *arguments, **options)
        # Given only at the end of a step, and then `do_wait_suspend` comes next.
        if "original_step_cmd" in options:
            ending_steps[threading.get_ident()] = mark
        else:
            mark()

    def do_wait_suspend(
        original: Callable[..., None],
        debugger: Any,
        thread: Any,
        frame: Any,
        event: str,
        argument: Any,
        exception_type: str | None = None,
    ) -> None:
        mark = ending_steps.pop(threading.get_ident(), None)

        def wait() -> None:
            if mark is not None:
                mark()
            original(debugger, thread, frame, event, argument, exception_type)

        exception = argument[1] if event == "exception" and argument is not None else None
        is_movable = mark is not None or (exception is None and getattr(thread, "stop_reason", 0) not in breakpoints)
        handle(Pause(wait, is_movable, exception, exception_type == _get(f"{_CONSTANTS}:EXCEPTION_TYPE_UNHANDLED")))

    _wrap("pydevd:PyDB", "set_suspend", set_suspend)
    _wrap("pydevd:PyDB", "do_wait_suspend", do_wait_suspend)


def suspend(frame: Any, announce: Callable[[], None]) -> None:
    """Stops the calling thread as at a breakpoint in `frame`, and returns when it resumes."""
    debugger, thread = _debugger(), threading.current_thread()
    if debugger is None:
        return
    info = _get(_THREAD_INFO)(thread)
    # pydevd has not met a thread that Python did not start.
    debugger.notify_thread_created(_get(f"{_CONSTANTS}:get_current_thread_id")(thread), thread)
    debugger.enable_tracing()
    announce()
    # A step that was under way ends here.
    info.pydev_original_step_cmd = info.pydev_step_cmd = -1
    info.pydev_step_stop = None
    debugger.set_suspend(thread, _get(f"{_COMMANDS}:CMD_SET_BREAK"))
    debugger.do_wait_suspend(thread, frame, "line", None)


def hand_step_to(thread: threading.Thread, frame: FrameType) -> None:
    """Moves the step that the user asked of the calling thread to the thread whose frames were shown."""
    mine, theirs = _get(_THREAD_INFO)(threading.current_thread()), _get(_THREAD_INFO)(thread)
    if mine.pydev_step_cmd == -1:
        return
    theirs.pydev_original_step_cmd, theirs.pydev_step_cmd = mine.pydev_original_step_cmd, mine.pydev_step_cmd
    theirs.pydev_step_stop = None if mine.pydev_step_stop is None else frame
    mine.pydev_original_step_cmd = mine.pydev_step_cmd = -1
    mine.pydev_step_stop = None
    mine.update_stepping_info()
    theirs.update_stepping_info()
    _debugger().set_trace_for_frame_and_parents(thread.ident, frame)


# Variables


def _find(reference: int) -> tuple[Any, Any, Any]:
    """The tracker, the variable and the scope of a reference or a frame id. Raises KeyError once it has expired."""
    own = _get(_SCHEMA)._translate_id_from_dap(reference)
    scope, own = (None, own) if isinstance(own, int) else (own, getattr(own, "variable_reference", None))
    tracker = _debugger().suspended_frames_manager._get_tracker_for_variable_reference(own)
    if tracker is None:
        raise KeyError(reference)
    return tracker, tracker.get_variable(own), scope


def variable_for(reference: int) -> Any:
    """pydevd's variable, with `value` and `evaluate_name`. For a frame's id, the value is the frame."""
    return _find(reference)[1]


def child_variable(reference: int, name: str) -> Any:
    """None if there is no row of that name."""
    _, parent, scope = _find(reference)
    return parent.get_child_variable_named(name, scope=scope)


def describe(name: str, value: object, evaluate_name: str | None, beside: int) -> dict[str, Any]:
    """A DAP Variable that lives as long as the reference or frame id `beside`."""
    tracker, neighbour, _ = _find(beside)
    variable = _get(f"{_FRAMES}:_ObjectVariable")(
        _debugger(), name, value, tracker._register_variable, evaluate_name=evaluate_name, frame=neighbour.frame
    )
    data: dict[str, Any] = variable.get_var_data()
    data["variablesReference"] = _get(_SCHEMA)._translate_id_to_dap(data["variablesReference"])
    return data


def add_resolver(resolver: object) -> None:
    """Puts a TypeResolveProvider before pydevd's own."""
    kind = _get("_pydevd_bundle.pydevd_extension_api:TypeResolveProvider")
    _get("_pydevd_bundle.pydevd_extension_utils:extensions_of_type")(kind).insert(0, resolver)
