"""The events around `backward`."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...tensors import torch_internals as internals
from ..base.stacks import leave_out_our_frames
from ..context import Context
from ..ops.thread_state import ThreadState
from ..ops.training import Backward, leaves_under
from ..rewind.backwards import BackwardWatcher
from ..rewind.graph import Graph
from ..rewind.steady.backwards import Chain, SteadyBackwards
from ..rewind.watcher import Watcher
from .devices.autograd_threads import begin_backward, end_backward, mark_nodes
from .grad_scaler import GradScalerHooks
from .patches import Function, Patches
from .pending_births import PendingBirths


class BackwardHooks:
    def __init__(self, context: Context, watcher: Watcher, births: PendingBirths, scaler: GradScalerHooks) -> None:
        self._context = context
        self._watcher = BackwardWatcher(context, watcher)
        self._steady = SteadyBackwards(context, watcher)
        self._births = births
        self._scaler = scaler
        self._running: dict[ThreadState, Backward] = {}

    def install(self, patches: Patches) -> None:
        if internals.supports(internals.BACKWARD):
            patches.wrap(*internals.RUN_BACKWARD, self._around)

    def _around(self, original: Function) -> Function:
        context, steady = self._context, self._steady

        def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            try:
                if is_dynamo_compiling():
                    return original(roots, *args, **kwargs)
                accumulates, frame = kwargs.get("accumulate_grad", False), sys._getframe(1)
                if accumulates and len(roots) == 1 and not any(args[1:]) and (chain := steady.begin(roots[0], frame)):
                    return self._run_steady(chain, original, roots, args, kwargs)
                if not context.is_running():
                    return original(roots, *args, **kwargs)
                state = context.threads.current()
                rerun = state.rerun if accumulates else None
                engine = partial(rerun.run_backward, original) if rerun else original
                if internals.in_backward():
                    mark_nodes(context, state, roots)
                    result = engine(roots, *args, **kwargs)
                    if accumulates and state in self._running and state.paused_mode is None:
                        self._after_nested(roots, self._running[state])
                    return result
                if rerun:
                    rerun.on_backward(roots, False)
                backward = Backward(context, state, roots, accumulates and not rerun, context.site_of(frame))
                result = self._run(backward, engine, args, kwargs)
                if rerun:
                    rerun.on_backward(roots, True)
                return result
            except BaseException as error:
                leave_out_our_frames(error)
                raise

        return run_backward

    def _run(self, backward: Backward, engine: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, watcher, state, roots = self._context, self._watcher, backward.state, backward.roots
        # Torch's own callers give all four.
        given: tuple[Any, ...] = (*args, *((), False, False, ())[len(args) :])
        gradients, keeps_graph, makes_graph, wanted = given[:4]
        backward.keeps_graph = bool(keeps_graph)
        is_tested = context.plan.keeps_calls and state.rerun is None
        graph = None
        if state.paused_mode is not None and state.call is None:  # An optimizer's step raised, and the program went on.
            context.missed_some |= not context.plan.keeps_calls
            state.resume()
        if state.rerun is None:
            backward.unscaled_loss = self._scaler.take_unscaled_loss()
        if is_tested:
            graph = watcher.before_backward(backward, gradients or (), bool(makes_graph))
        log = state.log if state.rerun is None and state.call is None else None
        if log is not None:
            log.add_backward(backward, gradients, makes_graph, wanted)
        context.emit("before_backward", backward)
        if graph is not None:
            is_plain = not (context.marks or backward.is_deferred or context.plan.inspects_all)
            graph.watch(state.mode, is_plain and bool(backward.losses) and context.loss_scale.scaler is None)
            state.pause()
        state.backward_frame, state.backward_sites = sys._getframe(), {}
        self._running[state] = backward
        context.loss_scale.is_applied = context.loss_scale.is_on
        try:
            was_counted = begin_backward(context, state, roots)
            try:
                result = engine(roots, *args, **kwargs)
            finally:
                end_backward(state, was_counted)
                state.backward_frame = None
                context.loss_scale.is_applied = False
                self._running.pop(state, None)
                if graph is not None:
                    graph.release()
                    state.resume()
        except BaseException as error:
            self._failed(backward, graph, is_tested, error)
            raise
        if makes_graph:
            made = _gradients(backward) if backward.accumulates else result
            mark_nodes(context, state, made, older=(*roots, *gradients))
        self._births.settle(state)
        if log is not None:
            log.end_backward(result)
        self._returned(backward, graph, is_tested, wanted, result)
        return result

    def _run_steady(self, chain: Chain, engine: Function, roots: Sequence[Any], args: Any, kwargs: Any) -> Any:
        state, steady = chain[0], self._steady
        state.backward_frame, state.backward_sites = sys._getframe(), {}
        try:
            try:
                result = engine(roots, *args, **kwargs)
                if steady.end(chain, roots[0]):
                    return result
            finally:
                state.backward_frame = None
                state.resume()
        except BaseException as error:
            backward = Backward(self._context, state, roots, True, chain[1])
            self._failed(backward, steady.graph_of(chain, roots[0]), True, error)
            raise
        self._births.settle(state)
        backward = Backward(self._context, state, roots, True, chain[1])
        self._returned(backward, steady.graph_of(chain, roots[0]), True, (), result)
        return result

    def _returned(self, backward: Backward, graph: Graph | None, is_tested: bool, wanted: Any, result: Any) -> None:
        context = self._context
        if not backward.keeps_graph and backward.state.rerun is None:
            context.history.backwards.append((backward.site, context.session.step, internals.next_sequence_number()))
        if is_tested:
            self._watcher.after_backward(backward, graph, wanted, result)
        context.emit("after_backward", backward)
        if is_tested and not backward.keeps_graph:
            self._watcher.release(backward, graph)

    def _failed(self, backward: Backward, graph: Graph | None, is_tested: bool, error: BaseException) -> None:
        leave_out_our_frames(error)
        self._births.abandon(backward.state)
        if is_tested:
            self._watcher.backward_failed(backward, graph, error)
        self._context.emit("backward_failed", backward, error)

    def _after_nested(self, roots: Sequence[Any], backward: Backward) -> None:
        if self._context.plan.listeners["after_backward"]:
            with self._context.shield():
                # Its other leaves are the checkpoint's inputs, which must not be kept.
                backward.nested_leaves += (leaf for leaf in leaves_under(roots) if isinstance(leaf, torch.nn.Parameter))


def _gradients(backward: Backward) -> Iterator[Any]:
    yield from (leaf.grad for leaf in backward.parameters)
