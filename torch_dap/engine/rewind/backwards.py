"""Cheap watching of backward: which nodes run under the mode, and the one test of its loss and gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...tensors import torch_internals as internals
from ...tensors.references import reference_to, references_to
from ..context import Context
from ..ops.call_sites import run_as_if_at
from ..ops.finite import all_finite, kinds_of_each, measure
from ..ops.training import Backward
from .graph import Graph
from .step_log import StepLog
from .watcher import Watcher

#: With more in one step, the rest of it is watched cheaply.
_BACKWARDS_IN_A_STEP = 200


class BackwardWatcher:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._leaves, self._updates = watcher.leaves, watcher.updates

    def before_backward(self, backward: Backward, gradients: Sequence[Any], makes_graph: bool) -> Graph | None:
        """Returns a graph if it reaches calls that run without the mode, which is then off."""
        context, state = self._context, backward.state
        if backward.accumulates:
            if state.call is not None:
                self._watcher.dissolve(state)
            if not context.plan.is_cheap:
                self._watcher.note_progress(None, _BACKWARDS_IN_A_STEP)
        calls = state.calls or self._watcher.calls_of(state)
        if makes_graph and not internals.in_transform() and (state.call or any(True for _ in calls.live)):
            calls.is_second_order = True
            calls.under_gradients = (calls.under_gradients or {}) | dict.fromkeys(calls.live)
            state.log = state.log or StepLog(context)
        if state.call is not None and not state.call.is_watched:
            self._before_inner_backward(backward)
            return None
        for loss in backward.losses:
            self._watcher.has_device |= not loss.is_cpu
        may_defer = self._watcher.has_device and context.plan.may_defer and not state.call
        state.defers = may_defer and not (calls.has_watched_graph or calls.pending.was_just_alarmed)
        calls.has_watched_graph = False
        if calls.pending.tests and not state.defers:
            calls.pending.settle()
        backward.is_deferred = state.defers
        graph = None
        with context.shield():
            if calls.under_gradients is not None and state.log.is_whole and state.call is None:
                reachable = calls.under_gradients | dict.fromkeys(calls.live)
                graph = Graph.of_second_order([call for call in reachable if not call.is_watched])
            elif unwatched := [call for call in calls.live if not call.is_watched]:
                graph = Graph(unwatched, backward.roots, gradients)
        return graph if graph is not None and graph.reached and state.mode is not None else None

    def after_backward(self, backward: Backward, graph: Graph | None, wanted: Sequence[Any], results: Any) -> None:
        """`wanted` and `results` are those of `autograd.grad`."""
        context, state = self._context, backward.state
        self._watcher.calls_of(state).keeper.arrived.clear()
        inner = state.call if state.call is not None and not state.call.is_watched else None
        if not backward.accumulates and graph is None:
            return
        leaves: list[Tensor] = []
        gradients: list[Tensor] = []
        flags: list[Tensor] = []
        with context.shield():
            if backward.accumulates:
                callees = frozenset(call.callee for call in (graph.reached if graph else [inner] if inner else ()))
                others = graph.leaves() if graph else inner.leaves if inner else ()
                leaves, gradients = self._leaves.with_gradients(backward, callees, others)
            else:
                leaves = [each for each, result in zip(wanted, results, strict=True) if result is not None]
                gradients = [result for result in results if result is not None]
            losses = [*backward.losses[:1], *([] if backward.unscaled_loss is None else [backward.unscaled_loss])]
            losses = [loss for loss in losses if type(loss) is Tensor and loss.is_floating_point() and not loss.is_meta]
            is_on_host = graph is not None and backward.accumulates and not self._watcher.has_device
            if is_on_host and len(losses) == 1:
                value, owners = internals.item_of(losses[0]), references_to(leaves)
                if self._updates.pass_on_host(context.session.step, value, owners, gradients):
                    return
            flags = [*measure(gradients), *(loss.detach().reshape(()) for loss in losses)]
            if graph is not None and graph.is_second_order:
                uses = {} if backward.accumulates else {id(each): state.log.encoded(each) for each in gradients}
                backward.memo[self] = (state.log.so_far(), uses)
        step, site = context.session.step, backward.site if backward.is_deferred else None

        def answer(values: list[float]) -> None:
            norms, losses = values[: len(leaves)], values[len(leaves) :]
            if backward.accumulates:
                self._updates.note_norms(norms)
                self._note_history(step, leaves, norms, losses)
            if not math.isfinite(sum(values)):
                if backward.is_deferred and backward.accumulates:
                    backward.spoiled = [each for each, norm in zip(leaves, norms, strict=True) if not norm < math.inf]
                explain = partial(self._explain_backward, backward, graph, inner, leaves, gradients)
                run_as_if_at(site, explain, (), {}) if site else explain()

        if flags:
            self._watcher.test(state, flags, answer, graph.kept() if graph and state.defers else [], always=True)
        if not self._leaves.has_optimizer:  # The weights are about to be changed by hand.
            self._watcher.settle(state)

    def backward_failed(self, backward: Backward, graph: Graph | None, error: BaseException) -> None:
        if backward.state.mode is not None and self._watcher.failures.is_worth_reruns(error):
            self._watcher.settle(backward.state)
            self._watcher.failures.backward_failed(backward, graph, error)

    def release(self, backward: Backward, graph: Graph | None) -> None:
        """Backward has freed what the calls saved, so their inputs go too."""
        state, calls = backward.state, self._watcher.calls_of(backward.state)
        if graph is not None:
            for call in graph.reached:
                call.awaits_backward = False
            for call in graph.calls_that_ran():
                calls.live.drop(call)
        if backward.accumulates and calls.under_gradients is not None and state.call is None:
            calls.under_gradients = None
            if state.log is not None and not self._context.plan.keeps_step:
                state.log.begin_step([call for call in calls.live if not (graph and call in graph.reached)])

    def _before_inner_backward(self, backward: Backward) -> None:
        state, call = backward.state, backward.state.call
        state.defers = False
        if backward.accumulates:
            call.backwards += 1
            is_finite = True
            with self._context.shield():
                is_finite = all_finite(backward.losses)
            if not is_finite:
                self._watcher.rewinder.explain_from_inside(state, call, backward.losses, [])

    def _note_history(self, step: int, leaves: list[Tensor], norms: list[float], losses: list[float]) -> None:
        scale = losses[0] / losses[1] if len(losses) == 2 and losses[1] else 1.0
        unscaled = [each / scale for each in norms] if scale != 1 and 0 < scale < math.inf else norms
        self._context.history.note(step, losses[-1] if losses else None, references_to(leaves), unscaled)

    def _explain_backward(
        self, backward: Backward, graph: Graph | None, inner: Any, leaves: list[Tensor], gradients: list[Tensor]
    ) -> None:
        context, state, bad, bad_loss = self._context, backward.state, [], None
        sparse = self._watcher.calls_of(state).sparse_gradients
        with context.shield():
            kinds = kinds_of_each(gradients)
            bad = [(leaf, each) for leaf, each, kind in zip(leaves, gradients, kinds, strict=True) if kind]
            if backward.accumulates:
                bad = self._leaves.newly_bad(bad)
                backward.add_parameters([leaf for leaf, _ in bad])
            for gradient in (each for _, each in bad if each.is_sparse):
                if (earlier := sparse.get(reference_to(gradient))) is not None:
                    context.plan.emit("reproduced", gradient, earlier, None)
                sparse[reference_to(gradient)] = internals.uncoalesced_values(gradient.detach())
            bad_loss = next(
                (each for each in backward.losses if context.is_marked(each) and not all_finite([each])), None
            )
        if bad_loss is not None and (graph or inner):
            for _, gradient in bad:
                context.emit("reproduced", gradient, bad_loss, None)
        elif bad and graph is not None and graph.is_second_order:
            step, uses = backward.memo.pop(self)
            self._watcher.rewinder.explain_step(state, step, [*graph.reached][-1], bad, uses)
        elif bad and graph is not None:
            self._watcher.rewinder.explain_gradients(state, graph, bad)
        elif bad and inner is not None:
            self._watcher.rewinder.explain_from_inside(state, inner, backward.roots, bad)
        if backward.is_deferred:
            context.emit("settled", backward)
