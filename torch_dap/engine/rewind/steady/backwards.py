"""A backward from a loss that comes from one result of one call, through nodes that need no watching."""

from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from ....tensors.torch_internals import (
    hide_from_compiler,
    item_of,
    mode_count,
    next_sequence_number,
    pop_mode,
    sequence_number_of,
    without_torch_function,
)
from ...base.stacks import Site
from ...ops.thread_state import ThreadState
from ..calls import Edge, KeptCall
from ..graph import BOUNDED, Graph
from .part import Steady

#: The thread, the backward's site, the call, and the edge at which gradients arrive, with those that have.
Chain = tuple[ThreadState, Site, KeptCall, Edge, list[Tensor | None]]


def _keep(arrived: list[Tensor | None], results: tuple[Tensor | None], _: Any) -> None:
    arrived.append(results[0])


class SteadyBackwards(Steady):
    def begin(self, loss: Any, frame: FrameType | None) -> Chain | None:
        """For one that frees its graph, and gives gradients to all its leaves. It takes the mode off."""
        context = self._context
        state = context.plan.is_cheap and self._state()
        if (
            not (state and state.calls)
            or type(loss) is not Tensor
            or loss.ndim
            or context.loss_scale.scaler is not None
        ):
            return None
        try:
            call = next(reversed(state.calls.live.calls), None)
            node: Any = loss.grad_fn
            if call is None or call.is_watched or call.sources or call.leaves or call.earlier_outputs:
                return None
            if not (loss.is_cpu and loss.is_floating_point()):
                return None
            while type(node).__name__ in BOUNDED and len(edges := node.next_functions) == 1:
                ((following, position),) = edges
                if following is not None and (number := sequence_number_of(following)) < call.end_node:
                    break
                node = following
            else:
                return None
            if (edge := (number, position)) not in call.edges or sequence_number_of(node) < call.end_node:
                return None
            if (site := self._site_of(frame)) not in (context.plan.announced or ()):
                self._announce(site)
                return None
            arrived = state.calls.keeper.arrived if call.has_keeper else []
            arrived.clear()
            if not call.has_keeper:
                node.register_hook(partial(_keep, arrived))
        except Exception as error:
            context.session.fault(error)
            return None
        state.paused_mode, state.mode = pop_mode(None), None
        return state, site, call, edge, arrived

    def end(self, chain: Chain, loss: Tensor) -> bool:
        """True if the loss and the gradients are finite. The mode is still off."""
        context, watcher, step = self._context, self._watcher, self._clock.step
        if not (context.plan.is_steady and context.plan.is_cheap) or mode_count():
            return False
        state, site, call, _, arrived = chain
        try:
            with without_torch_function():
                found = watcher.leaves.gradients_of(call.callee)
                if found is None or not watcher.updates.pass_on_host(step, item_of(loss), *found):
                    return False
        except Exception as error:
            context.session.fault(error)
            return False
        arrived.clear()
        state.calls.live.calls.pop(call, None)
        context.history.backwards.append((site, step, next_sequence_number()))
        return True

    def graph_of(self, chain: Chain, loss: Tensor) -> Graph | None:
        """For the long way to go on with."""
        state, _, call, edge, arrived = chain
        gradients, arrived[:] = [each for each in arrived if each is not None], []
        with self._context.shield():
            if call.target is not None:
                graph = Graph([each for each in state.calls.live if not each.is_watched], [loss], ())
                for gradient in gradients:
                    graph.arrive(edge, gradient)
                return graph
        return None


hide_from_compiler(_keep)
