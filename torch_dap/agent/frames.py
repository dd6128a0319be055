"""Live frames: whose they are, and how to lend them to another thread."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import pydevd_internals

OWN_PACKAGE = __name__.partition(".")[0]

# torch looks here for a rule before it calls any dispatch mode.
_RUN_FOR_ANY_MODE = "torch._library.simple_registry"


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_in_our_helper() -> bool:
    """Whether pydevd is tracing library code that runs only because the engine does. No step must end there."""
    callee = OWN_PACKAGE
    for each in itertools.dropwhile(pydevd_internals.is_hidden, frames_from(sys._getframe(1))):
        if pydevd_internals.is_user_code(each):
            return False
        if each.f_globals.get("__name__") == _RUN_FOR_ANY_MODE:
            return True
        # Outside the handler, our code calls torch and runpy on the program's behalf, as around `backward`.
        on_behalf = each.f_code.co_name != "__torch_dispatch__" and callee in ("torch", "runpy", OWN_PACKAGE)
        if package_of(each) == OWN_PACKAGE and not on_behalf:
            return True
        callee = package_of(each)
    return False


class BorrowedFrame:
    """A frame of the thread that waits in `backward`, shown for one of autograd's own threads.

    pydevd files frames by their identity, so two stopped threads must not share the real one.
    """

    def __init__(self, frame: FrameType) -> None:
        self.real = frame
        self.f_back = None if frame.f_back is None else BorrowedFrame(frame.f_back)
        self.f_trace = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
