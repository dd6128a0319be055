"""Has running threads push or pop the dispatch mode, which each can do only for itself."""

import ctypes
import sys
import threading
from types import FrameType

from ..engine.core import get_engine
from . import line_events, pydevd_internals
from .frames import OWN_PACKAGE, frames_from, package_of


def sync_all() -> None:
    engine = get_engine()
    for thread in threading.enumerate():
        ident = thread.ident
        if ident is None or pydevd_internals.is_debugger_thread(thread) or engine.thread_in_sync(ident):
            continue
        # Not kept in a local: it holds this very frame, and the cycle would keep the program's tensors alive.
        _sync_at_next_line(ident, sys._current_frames().get(ident))
        # The main thread may not be traced: it is still in debugpy's own start-up, or debugpy has gone.
        if thread is threading.main_thread():
            ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None)


def sync_this_thread() -> None:
    if not get_engine().sync_thread():
        _sync_at_next_line(threading.get_ident(), sys._getframe())


def _is_safe(frame: FrameType) -> bool:
    """torch and the engine may be half-way through changing modes."""
    return package_of(frame) not in ("torch", OWN_PACKAGE)


def _sync_at_next_line(thread: int, frame: FrameType | None) -> None:
    frames = [each for each in frames_from(frame) if _is_safe(each) and not pydevd_internals.is_hidden(each)]
    line_events.wait_for_line(thread, "sync", frames, lambda frame, returning: get_engine().sync_thread())


def _sync_main_thread(_: object) -> int:
    interrupted = sys._getframe().f_back
    if interrupted is not None and _is_safe(interrupted):
        get_engine().sync_thread()
    return 0


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_sync_main_thread)
