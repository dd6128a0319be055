"""The short way for healthy operations while an observer scans all results, as the recorder does.

The observer sees each at once. Only what it cannot vouch for, or what others want too, goes on to the runtime.
"""

import inspect
import sys
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..tensors.torch_internals import without_torch_function
from .op_table import OpInfo
from .operation import Operation
from .operation_hits import is_in_scope
from .threads import NO_FRAME, ThreadState
from .trails import Site

if TYPE_CHECKING:
    from .runtime import Runtime

# Such a frame can have another caller each time that it resumes.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scanning:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._muted = runtime.engine.muting.threads

    def run(self, state: ThreadState, info: OpInfo, args: Any, kwargs: Any, site: Site | None) -> Any:
        """Called by the mode's handler, with the live site if it has that already."""
        runtime, plan = self._runtime, self._engine.plan
        scanner = plan.scanner
        if scanner is None:  # Another thread has just changed the plan.
            return runtime.run_in_detail(state, info, args, kwargs, needs_following=False)
        operation = Operation(runtime, state, info, args, kwargs)
        operation.started = started = perf_counter()
        try:
            operation.result = result = info.call(*args, **kwargs)
        except Exception as error:
            runtime.operation_raised(state, info, args, kwargs, error)
            raise
        operation.seconds = perf_counter() - started

        # A whole shield is not needed, and would cost as much as measuring a small tensor.
        thread, is_finite, is_wanted = get_ident(), False, True
        self._muted[thread] = 1
        try:
            with without_torch_function():
                if site is None:
                    frame, (held, sites) = sys._getframe(1).f_back, state.held_frame
                    site = (frame is held and frame and sites.get(frame.f_lasti)) or _locate(operation, frame)
                operation.live_site = site
                scope = scanner.scope or plan.scope
                if scope.is_everywhere or is_in_scope(operation, scope):
                    is_finite = bool(scanner.operation(operation))
                is_wanted = operation.node is None and not site.in_optimizer and runtime.sampling.may_want(site.stack)
        except Exception as error:
            self._engine.switch_off(scanner, error)
        finally:
            del self._muted[thread]

        needs_scan = info.scans and not is_finite
        if needs_scan or is_wanted or plan.each_operation or info.is_higher_order:
            operation.is_observed = True
            runtime.conclude(operation, needs_scan)
        return result


def _locate(operation: Operation, frame: FrameType | None) -> Site:
    """Holds the frame if it runs backward or an optimizer: what lies beyond it then need not be walked again.

    Any other is let go, since holding a frame keeps its tensors alive after it has returned.
    """
    state, site = operation.state, operation.site_at(frame)
    held, sites = state.held_frame
    if frame is None or frame.f_code.co_flags & _RESUMABLE:
        state.held_frame = NO_FRAME
    elif frame is held:
        sites[frame.f_lasti] = site
    elif (state.backward_frame and frame.f_back is state.backward_frame) or (state.in_optimizer and site.in_optimizer):
        if held is None or frame.f_back is not held:  # A helper of the held frame will return to it.
            state.held_frame = (frame, {frame.f_lasti: site})
    elif state.backward_frame is None:
        state.held_frame = NO_FRAME
    return site
