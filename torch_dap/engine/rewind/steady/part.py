"""What the parts of the short way have in common."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any

from ....tensors.devices import capture_probes
from ....tensors.torch_internals import graph_task, has_function_mode, mode_at, mode_count, tracing_state
from ...base.stacks import Site
from ...context import Context
from ...ops.call_sites import Sites
from ..watcher import Watcher

#: Each frame is reached from the first, so the cost grows with the square of this.
_MOST_FRAMES = 16


class Steady:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._clock, self._muted = context.session.clock, context.session.muting.threads
        self._site_of = LastSite(context.sites).here

    def _state(self) -> Any:
        """The calling thread's `ThreadState`, if it is between calls and nothing unusual is going on."""
        context = self._context
        if not context.plan.is_steady or context.marks or self._muted or self._watcher.has_device or capture_probes:
            return None
        if mode_count() != 1 or graph_task() != -1 or has_function_mode() or tracing_state():
            return None
        try:
            state = (mode := mode_at(0)).thread_state
        except AttributeError:  # It is the program's.
            return None
        return state if state.mode is mode and not (state.call or state.rerun or state.log) else None

    def _announce(self, site: Site) -> None:
        """For one that is new, and so is left to the long way."""
        if (announced := self._context.plan.announced) is not None:
            announced.add(site)


class LastSite:
    """Tells, with no loop in Python, that a hook has been reached from the same stack as before."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._last: Site | None = None
        #: A function of the frame, what it gave, and the site. One tuple, since threads share it.
        self._known: tuple[Callable[[object], object], object, Site | None] = (bool, None, None)

    def here(self, frame: FrameType | None) -> Site:
        describe, description, site = self._known
        try:
            if describe(frame) == description:
                return site  # type: ignore[return-value]
        except AttributeError:  # This stack is shorter.
            pass
        site = self._sites.here(frame)
        if site is self._last and site.module is None:
            self._learn(frame, site)
        self._last = site
        return site

    def _learn(self, frame: FrameType | None, site: Site) -> None:
        depth, has_floor = self._sites.frames_that_decide(frame) or (0, False)
        if 0 < depth <= _MOST_FRAMES:
            describe = _describer(depth, has_floor)
            self._known = (describe, describe(frame), site)


@cache
def _describer(depth: int, has_floor: bool) -> Callable[[object], object]:
    """Gives the code and instruction of so many frames, and shows that the stack ends after them."""
    names = ["f_back." * above + name for above in range(depth) for name in ("f_code", "f_lasti")]
    return attrgetter(*names, "f_back." * depth + "f_code" if has_floor else ".".join(["f_back"] * depth))
