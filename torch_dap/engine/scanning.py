"""The short way for healthy operations while an observer scans all results, as the recorder does.

The observer sees each at once. Only what it cannot vouch for, or what others want too, goes on to the runtime.
"""

import inspect
import sys
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..tensors.torch_internals import current_node, without_torch_function
from .op_table import OpInfo
from .operation import Operation
from .operation_hits import is_in_scope
from .scope import Scope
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
        started = perf_counter()
        try:
            result = info.call(*args, **kwargs)
        except Exception as error:
            runtime.operation_raised(state, info, args, kwargs, error)
            raise
        seconds = perf_counter() - started

        # A whole shield is not needed, and would cost as much as measuring a small tensor.
        thread, scope, express = get_ident(), scanner.scope or plan.scope, scanner.express
        operation, is_finite = None, False
        self._muted[thread] = 1
        try:
            with without_torch_function():
                if site is None:
                    frame, (held, sites) = sys._getframe(1).f_back, state.held_frame
                    site = (frame is held and frame and sites.get(frame.f_lasti)) or self._locate(state, frame)
                node = current_node()
                is_wanted = plan.each_operation or (
                    node is None and not site.in_optimizer and runtime.sampling.may_want(site.stack)
                )
                if express and info.is_simple and scope.is_everywhere and isinstance(result, Tensor) and not is_wanted:
                    station = self.station(state, info, site, node, scope)
                    if express(state, info, args, kwargs, result, station, started, seconds):
                        return result
                operation = Operation(runtime, state, info, args, kwargs)
                operation.result, operation.started, operation.seconds = result, started, seconds
                operation.live_site, operation.is_observed = site, True
                is_finite = is_in_scope(operation, scope) and bool(scanner.operation(operation))
                if (is_finite or not info.scans) and not (is_wanted or info.is_higher_order):
                    return result
        except Exception as error:
            self._engine.switch_off(scanner, error)
        finally:
            del self._muted[thread]

        if operation is not None:
            runtime.conclude(operation, needs_scan=info.scans and not is_finite)
        elif info.scans:
            runtime.follow(state, info, args, kwargs, result)
        return result

    def station(self, state: ThreadState, info: OpInfo, site: Site, node: Any, scope: Scope) -> object:
        """A key. Operations that share one have the same name, stacks, module, phase, thread and line to blame."""
        forward = None if node is None else (self._runtime.threads.forward_of(node, state),)
        return info, site, forward, state.in_optimizer, scope, state.serial, state.ident

    def _locate(self, state: ThreadState, frame: FrameType | None) -> Site:
        """Holds the frame if it runs backward or one of torch's optimizers, to spare walking the stack beyond it again.

        Holding a frame keeps its tensors alive after it has ended. We hear when these end, and let go.
        """
        site, (held, sites) = self._runtime.live_site(state, frame), state.held_frame
        runs_backward = state.backward_frame and frame and frame.f_back is state.backward_frame
        if frame is None or frame.f_code.co_flags & _RESUMABLE:
            state.held_frame = NO_FRAME
        elif frame is held:
            sites[frame.f_lasti] = site
        elif runs_backward or (state.in_optimizer and site.in_optimizer and _is_in_torch_optim(frame)):
            if held is None or frame.f_back is not held:  # A helper of the held frame will return to it.
                state.held_frame = (frame, {frame.f_lasti: site})
        elif state.backward_frame is None:
            state.held_frame = NO_FRAME
        return site


def _is_in_torch_optim(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.optim.")
