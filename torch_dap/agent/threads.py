"""Has running threads push or pop the dispatch mode, which each can do only for itself."""

import ctypes
import sys
import threading
from types import FrameType

from ..engine.core import get_engine
from ..engine.stacks import Author, place_of, program_frames
from . import line_events, pydevd_internals


def sync_all() -> None:
    engine, frames = get_engine(), sys._current_frames()
    for thread in threading.enumerate():
        ident = thread.ident
        if ident is None or pydevd_internals.is_debugger_thread(thread) or engine.thread_in_sync(ident):
            continue
        _sync_at_next_line(ident, frames.get(ident))
        # The main thread may not be traced: it is still in debugpy's own start-up, or debugpy has gone.
        if thread is threading.main_thread():
            ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None)


def sync_this_thread() -> None:
    if not get_engine().sync_thread():
        _sync_at_next_line(threading.get_ident(), sys._getframe())


def _sync_at_next_line(thread: int, frame: FrameType | None) -> None:
    # Not in torch, which may be half-way through changing its own modes.
    frames = [each for each in program_frames(frame) if place_of(each).author is not Author.TORCH]
    line_events.wait_for_line(thread, "sync", frames, lambda frame, returning: get_engine().sync_thread())


def _sync_main_thread(_: object) -> int:
    interrupted = sys._getframe().f_back
    package = "torch" if interrupted is None else str(interrupted.f_globals.get("__name__")).partition(".")[0]
    if package not in ("torch", __name__.partition(".")[0]):
        get_engine().sync_thread()
    return 0


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_sync_main_thread)
