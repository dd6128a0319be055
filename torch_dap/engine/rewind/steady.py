"""The short way through the commonest healthy step on the host: a plain call, a loss of its one result, an update.

A step's own work leaves the processor's caches cold, so our cost goes with how much of our code runs. Each method here
either leaves things as the long way would, or declines and leaves it to that. It sends no event, since each part
repeats one that was announced. It takes no shield, since the program has no mode of its own and the tensors are plain.
"""

import sys
import weakref
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.compiler import is_compiling
from torch.optim import Optimizer

from ...tensors.devices import capture_probes
from ...tensors.torch_internals import (
    graph_task,
    has_function_mode,
    has_other_step_hooks,
    hide_from_compiler,
    in_transform,
    mode_at,
    mode_count,
    next_sequence_number,
    sequence_number_of,
    tracing_state,
    without_torch_function,
)
from ..base.stacks import Site
from ..context import Context
from ..ops.bounded_updates import is_bounded
from ..ops.finite import are_finite_on_host
from ..ops.thread_state import ThreadState
from .backwards import BackwardWatcher
from .calls import Edge, KeptCall, kind_of_call
from .graph import BOUNDED, Graph
from .state.environment import Environment
from .watcher import Watcher

_NODE = attrgetter("grad_fn")


class Chain:
    """A backward from a loss that comes from one result of one call, through nodes that need no watching."""

    def __init__(self, state: ThreadState, site: Site, call: KeptCall, edge: Edge) -> None:
        self.state, self.site, self.call, self.edge = state, site, call, edge
        self.arrived: list[Tensor] = []


def _keep(arrived: list[Tensor], results: tuple[Tensor | None], _: Any) -> None:
    if results[0] is not None:
        arrived.append(results[0])


class Steady:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._muted = context.session.muting.threads
        self._clock = context.session.clock
        self._backwards = BackwardWatcher(context, watcher)

    def begin_call(self, module: Any, original: Any, args: Any, kwargs: Any) -> tuple[ThreadState, KeptCall] | None:
        """Called two frames below the wrapper of `Module.__call__`. It takes the mode off."""
        context, state = self._context, self._state()
        if state is None or is_compiling() or in_transform():
            return None
        try:
            kind, inputs = kind_of_call(module, args, kwargs)
            if kind not in (context.plan.announced or ()) or any(map(_NODE, inputs)):
                return None
            callee = self._watcher.callees.of(module)
            if not (is_grad_enabled() and module.training and callee.count_plain_call()):
                return None
            site = context.sites.here(sys._getframe(2).f_back)
            call = KeptCall(callee, module, partial(original, module), args, kwargs, site)
            call.environment = Environment((), callee.uses_other_generators)
        except Exception as error:
            context.session.fault(error)
            return None
        call.inputs, call.first_node, call.step = inputs, next_sequence_number(), self._clock.step
        call.has_compiled, state.call = callee.is_compiled, call
        state.pause_alone()
        return state, call

    def end_call(self, state: ThreadState, call: KeptCall, result: Any) -> None:
        context, outputs = self._context, [result]
        if context.plan.is_steady and state.call is call and not (call.has_bad_read or mode_count()):
            try:
                if are_finite_on_host(outputs):
                    call.note_edges(outputs)
                    self._watcher.failures.note(state, call, outputs)
                    if call.edges:
                        state.calls.live.add(call, outputs)
                    state.call = None
                    state.resume()
                    return
            except Exception as error:
                context.session.fault(error)
        self._watcher.end(state, call, result)

    def begin_backward(self, loss: Any, frame: FrameType | None) -> Chain | None:
        """For one that frees its graph, and gives gradients to all its leaves. It takes the mode off."""
        context, state = self._context, self._state()
        if state is None or context.loss_scale.scaler is not None:
            return None
        try:
            call = state.calls.live.newest()
            if call is None or call.is_watched or call.sources or type(loss) is not Tensor or loss.ndim:
                return None
            node: Any = loss.grad_fn if loss.is_cpu and loss.is_floating_point() else None
            while type(node).__name__ in BOUNDED and len(edges := node.next_functions) == 1:
                ((following, position),) = edges
                if following is not None and (edge := (sequence_number_of(following), position)) in call.edges:
                    break
                node = following
            else:
                return None
            site = context.sites.here(frame)
            if sequence_number_of(node) < call.end_node or not self._is_repeat(site):
                return None
            chain = Chain(state, site, call, edge)
            node.register_hook(partial(_keep, chain.arrived))
        except Exception as error:
            context.session.fault(error)
            return None
        state.pause_alone()
        return chain

    def end_backward(self, chain: Chain, loss: Tensor) -> bool:
        """True if the loss and the gradients are finite. The mode is still off."""
        context = self._context
        if not context.plan.is_steady or mode_count():
            return False
        try:
            with without_torch_function():
                found = self._watcher.leaves.known_with_gradients(chain.call.callee)
                if found is None or not self._backwards.pass_on_host(loss, *found):
                    return False
        except Exception as error:
            context.session.fault(error)
            return False
        chain.arrived.clear()
        chain.state.calls.live.drop(chain.call)
        context.history.backwards.append((chain.site, self._clock.step, next_sequence_number()))
        return True

    def graph_of(self, chain: Chain, loss: Tensor) -> Graph | None:
        """For the long way to go on with."""
        with self._context.shield():
            graph = Graph([chain.call], [loss], ())
            while chain.arrived:
                graph.arrive(chain.edge, chain.arrived.pop())
            return graph
        return None

    def begin_update(self, optimizer: Optimizer, frame: FrameType) -> ThreadState | None:
        """For one with no closure. It takes the mode off, and the results need no test."""
        context, state, watcher = self._context, self._state(), self._watcher
        if state is None or state.in_optimizer or is_inference_mode_enabled():
            return None
        try:
            if watcher.updates.is_doubtful or has_other_step_hooks(optimizer) or not is_bounded(optimizer):
                return None
            if not (self._clock.is_led_by(optimizer) and optimizer.param_groups[0]["lr"]):
                return None
            if not (context.update_counts.goes_on(optimizer) and watcher.leaves.knows(optimizer)):
                return None
            if not self._is_repeat(site := context.sites.here(frame)):
                return None
        except Exception as error:
            context.session.fault(error)
            return None
        context.history.updates.append((site, weakref.ref(optimizer), next_sequence_number()))
        state.in_optimizer = True
        state.pause_alone()
        return state

    def _state(self) -> ThreadState | None:
        """The calling thread's, if it is between calls and nothing unusual is going on."""
        context = self._context
        if not context.plan.is_steady or context.marks or self._muted or self._watcher.has_device or capture_probes:
            return None
        if mode_count() != 1 or graph_task() != -1 or has_function_mode() or tracing_state():
            return None
        mode = mode_at(0)
        state: ThreadState | None = getattr(mode, "thread_state", None)
        if state is None or state.mode is not mode or state.calls is None:
            return None
        return None if state.call or state.rerun or state.log else state

    def _is_repeat(self, site: Site) -> bool:
        """The long way announces it if it is not."""
        announced = self._context.plan.announced
        if announced is not None and site not in announced:
            announced.add(site)
            return False
        return True


hide_from_compiler(_keep)
