"""Runs a function on a thread of the program when it reaches its next line, beside pydevd's own tracing."""

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from . import notices

# Takes the frame and whether it is returning. True ends the wait.
Callback = Callable[[FrameType, bool], bool]


@dataclass(frozen=True)
class _Wait:
    codes: frozenset[CodeType]
    callback: Callback


_waits: dict[tuple[int, object], _Wait] = {}


def wait_for_line(thread: int, purpose: object, frames: Iterable[FrameType], callback: Callback) -> None:
    """Calls back at each line or return in `frames`. Replaces the thread's earlier wait for the same purpose."""
    frames = list(frames)
    _waits[thread, purpose] = _Wait(frozenset(frame.f_code for frame in frames), callback)
    _arm(frames)


def rearm(frames: Iterable[FrameType]) -> None:
    """pydevd replaces the tracers of a thread's frames when it stops there."""
    _arm([frame for frame in frames if _waits_in(frame)])


def forget() -> None:
    _waits.clear()


def _waits_in(frame: FrameType) -> list[tuple[tuple[int, object], _Wait]]:
    thread = threading.get_ident()
    return [(key, wait) for key, wait in list(_waits.items()) if key[0] == thread and frame.f_code in wait.codes]


def _notify(frame: FrameType, returning: bool) -> None:
    for key, wait in _waits_in(frame):
        try:
            done = wait.callback(frame, returning)
        except Exception as error:
            notices.report_fault(error)
            done = True
        if done and _waits.get(key) is wait:
            del _waits[key]
            _arm([])


if sys.version_info >= (3, 12):
    _monitored: set[CodeType] = set()
    _tools: list[int] = []

    def _on_line(code: CodeType, line: int) -> None:
        _notify(sys._getframe(1), returning=False)

    def _on_return(code: CodeType, offset: int, value: object) -> None:
        _notify(sys._getframe(1), returning=True)

    def _arm(frames: list[FrameType]) -> None:
        monitoring, events = sys.monitoring, sys.monitoring.events
        if not _tools:
            # 3 and 4 are assigned to no kind of tool.
            _tools.append(next(tool for tool in (4, 3, 2, 1) if monitoring.get_tool(tool) is None))
            monitoring.use_tool_id(_tools[0], "torch-dap")
            monitoring.register_callback(_tools[0], events.LINE, _on_line)
            monitoring.register_callback(_tools[0], events.PY_RETURN, _on_return)
        wanted = {code for wait in list(_waits.values()) for code in wait.codes}
        for code in wanted ^ _monitored:
            monitoring.set_local_events(_tools[0], code, events.LINE | events.PY_RETURN if code in wanted else 0)
            (_monitored.add if code in wanted else _monitored.discard)(code)

else:

    class _Tracer:
        """Stands in front of pydevd's tracer for one frame, for as long as something waits there."""

        def __init__(self, frame: FrameType) -> None:
            self._previous: Any = frame.f_trace

        def __call__(self, frame: FrameType, event: str, argument: object) -> None:
            frame.f_trace = self._previous
            if event in ("line", "return"):
                _notify(frame, returning=event == "return")
            # Read again: a stop in the callback may have started a step, which this very event ends.
            tracer: Any = frame.f_trace
            if tracer is not None and (successor := tracer(frame, event, argument)) is not None:
                frame.f_trace = successor
            rearm([frame])

    def _arm(frames: list[FrameType]) -> None:
        for frame in frames:
            if not isinstance(frame.f_trace, _Tracer):
                frame.f_trace = _Tracer(frame)
