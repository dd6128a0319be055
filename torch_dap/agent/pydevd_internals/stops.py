"""Stopping a thread, and stepping on from there."""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from .names import COMMANDS, CONSTANTS, SCHEMA, THREAD_INFO, current_debugger, get, wrap


def mark_as_debugger_thread(thread: threading.Thread) -> None:
    """pydevd then neither lists, traces nor pauses it."""
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)


def is_debugger_thread(thread: threading.Thread) -> bool:
    return bool(getattr(thread, "is_pydev_daemon_thread", False))


def current_thread_id() -> int:
    """As the editor knows it."""
    own = get(f"{CONSTANTS}:get_current_thread_id")(threading.current_thread())
    return int(get(SCHEMA)._translate_id_to_dap(own))


@dataclass(frozen=True)
class Pause:
    #: Blocks until the editor resumes. If it is not called, the step or pause goes on to the next traced line.
    wait: Callable[[], None]
    frame: FrameType
    #: A step or a pause, as against a breakpoint or an exception.
    is_movable: bool
    exception: BaseException | None
    uncaught: bool


def around_pauses(handle: Callable[[Pause], None]) -> None:
    """Calls `handle` on each thread that stops, for whatever reason."""
    breakpoints = (get(f"{COMMANDS}:CMD_SET_BREAK"), get(f"{COMMANDS}:CMD_SET_FUNCTION_BREAK"))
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
        if isinstance(exception, BaseException) and isinstance(argument[2], TracebackType):
            exception.__traceback__ = argument[2]  # Python 3.11 does this only once a handler has caught it.
        is_movable = mark is not None or (exception is None and getattr(thread, "stop_reason", 0) not in breakpoints)
        uncaught = exception_type == get(f"{CONSTANTS}:EXCEPTION_TYPE_UNHANDLED")
        handle(Pause(wait, frame, is_movable, exception, uncaught))

    wrap("pydevd:PyDB", "set_suspend", set_suspend)
    wrap("pydevd:PyDB", "do_wait_suspend", do_wait_suspend)


def _unmonitored(function: Callable[[], object]) -> None:
    """While pydevd's monitoring or Python makes the object for a foreign thread, the monitoring would make a second.

    One would then be lost, and requests to it never answered. Inside a profile function nothing is monitored.
    """
    before = sys.getprofile()
    sys.setprofile(lambda *_: function())
    try:
        sys.setprofile(before)  # Calls it.
    except BaseException:
        sys.setprofile(before)
        raise


def _current_thread() -> threading.Thread:
    if all(thread.ident != threading.get_ident() for thread in threading.enumerate()):
        _unmonitored(threading.current_thread)
    return threading.current_thread()


def introduce_thread() -> None:
    """pydevd has not met a thread that Python did not start. This has it list and trace the calling one."""
    debugger, thread = current_debugger(), _current_thread()
    if debugger is not None:
        debugger.notify_thread_created(get(f"{CONSTANTS}:get_current_thread_id")(thread), thread)
        _unmonitored(debugger.enable_tracing)


def suspend(frame: Any, announce: Callable[[], None]) -> None:
    """Stops the calling thread as at a breakpoint in `frame`, and returns when it resumes."""
    debugger, thread = current_debugger(), _current_thread()
    if debugger is None:
        return
    info = get(THREAD_INFO)(thread)
    introduce_thread()
    announce()
    # A step that was under way ends here.
    info.pydev_original_step_cmd = info.pydev_step_cmd = -1
    info.pydev_step_stop = None
    debugger.set_suspend(thread, get(f"{COMMANDS}:CMD_SET_BREAK"))
    debugger.do_wait_suspend(thread, frame, "line", None)


def trace_running_frames() -> None:
    """Frames that began while the thread was not traced would pass their breakpoints."""
    if (debugger := current_debugger()) is not None:
        debugger.set_trace_for_frame_and_parents(threading.get_ident(), sys._getframe())


def is_stepping() -> bool:
    return bool(get(THREAD_INFO)(threading.current_thread()).pydev_step_cmd != -1)


def hand_step_out_to_caller(frame: FrameType) -> None:
    """A step that waits for this frame to return then ends on its caller's next line at the latest."""
    thread = threading.current_thread()
    info = get(THREAD_INFO)(thread)
    if info.pydev_step_stop is frame:
        only_my_code = info.pydev_step_cmd == get(f"{COMMANDS}:CMD_STEP_RETURN_MY_CODE")
        over, over_my_code = get(f"{COMMANDS}:CMD_STEP_OVER"), get(f"{COMMANDS}:CMD_STEP_OVER_MY_CODE")
        info.pydev_step_cmd = over_my_code if only_my_code else over
        info.pydev_step_stop = frame.f_back
        info.update_stepping_info()
        current_debugger().set_trace_for_frame_and_parents(thread.ident, frame.f_back)


def end_step_in(frame: FrameType) -> bool:
    """Stops the calling thread there, if its step is to end in that frame or in the next that may be shown."""
    debugger, thread = current_debugger(), threading.current_thread()
    info = get(THREAD_INFO)(thread)
    only_my_code = info.pydev_step_cmd == get(f"{COMMANDS}:CMD_STEP_INTO_MY_CODE")
    ends_anywhere = only_my_code or info.pydev_step_cmd == get(f"{COMMANDS}:CMD_STEP_INTO")
    if debugger is None or not is_stepping() or not (ends_anywhere or info.pydev_step_stop is frame):
        return False
    if debugger.apply_files_filter(frame, frame.f_code.co_filename, only_my_code):
        return False
    debugger.set_suspend(thread, info.pydev_step_cmd, original_step_cmd=info.pydev_original_step_cmd)
    debugger.do_wait_suspend(thread, frame, "return", None)
    return True


def hand_step_to(thread: threading.Thread, frame: FrameType) -> None:
    """Moves the step that the user asked of the calling thread to the thread whose frames were shown."""
    mine, theirs = get(THREAD_INFO)(threading.current_thread()), get(THREAD_INFO)(thread)
    if mine.pydev_step_cmd == -1:
        return
    theirs.pydev_original_step_cmd, theirs.pydev_step_cmd = mine.pydev_original_step_cmd, mine.pydev_step_cmd
    theirs.pydev_step_stop = None if mine.pydev_step_stop is None else frame
    mine.pydev_original_step_cmd = mine.pydev_step_cmd = -1
    mine.pydev_step_stop = None
    mine.update_stepping_info()
    theirs.update_stepping_info()
    current_debugger().set_trace_for_frame_and_parents(thread.ident, frame)
