"""Finding where non-finite values began, by running the calls that made them again.

It reports nothing. It tells the checks which of a rerun's tensors stand for which real ones, and they go on as if
they had watched the real call.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ...tensors.devices import has_run_out
from ..context import Context
from ..ops.finite import KINDS, NAN, kinds_of, kinds_of_each
from ..ops.thread_state import ThreadState
from ..ops.training import Unexplained
from .calls import KeptCall
from .graph import Graph
from .rerun import EndOfRerun, NeedsGraph, Rerun
from .state.spilling import LEAST_FOR_ROOM
from .state.write_guard import CannotRerun
from .step_log import LoggedStep, Use
from .step_rerun import StepRerun

#: Leaves, each with its gradient.
Gradients = list[tuple[Tensor, Tensor]]

_SECONDS_OF_OTHER_DRAWS = 10
_MOST_OTHER_DRAWS = 500
_OTHER_DRAWS = "Compiled code draws other random numbers than eager code, so this line was found by trying other draws."
_OTHER_INPUTS = "An input that was too large to copy was overwritten, so this line was found with its new values."
_NOT_ON_OTHER_INPUTS = "and did not when it ran again, but an input that was too large to copy had been overwritten"
_NO_ROOM = "it ran out of memory"
_NOT_WHEN_EAGER = (
    "and did not when it ran again eagerly on the same inputs. That points to the compiler, a kernel or the hardware. "
    "With TORCH_COMPILE_DISABLE=1 you can tell whether it is the compiler"
)
_OTHER_NUMBERS = (
    "and did not when it ran again with other random numbers. It had not been seen to draw from Python's or NumPy's "
    "generator, so their state was not kept. From now on it is"
)
_NOT_AGAIN = (
    "and did not when it ran again on the same inputs. That points to a kernel that is not deterministic, memory "
    "that was never written, state that is outside the module or has changed since, or the hardware"
)


class Rewinder:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: Some callee holds a DDP module, so gradients may have come from other ranks.
        self.is_data_parallel = False

    def explain_outputs(self, state: ThreadState, call: KeptCall, outputs: list[Tensor]) -> None:
        """Some output may be non-finite, or such a value was read inside the call."""
        with self._context.shield():
            bad = self._unexplained(outputs)
            if not call.has_bad_read:
                bad = {at: kinds for at, kinds in bad.items() if not self._recall(call, outputs[at], kinds, False)}
                if not bad:
                    return
        obstacle, missing = None, dict(bad)

        def compare(rerun: Rerun, note: str) -> bool:
            with self._context.shield():
                for at in [at for at in missing if at < len(rerun.outputs) and kinds_of(rerun.outputs[at])]:
                    self._context.plan.emit("reproduced", outputs[at], rerun.outputs[at], note)
                    self._remember(call, outputs[at], missing.pop(at), False)
            return len(missing) < len(bad) or not bad

        call.callee.note_rewind()
        with self._context.session.rewinding():
            obstacle = self._try_draws(state, call, compare, keeps_graph=False)
        if missing:
            self._give_up(call, [outputs[at] for at in missing], "forward", obstacle)

    def explain_gradients(self, state: ThreadState, graph: Graph, bad: Gradients) -> None:
        """The calls run again in the order of the backward, until one comes to a leaf whose real gradient is bad."""
        context, missing = self._context, {id(leaf): gradient for leaf, gradient in bad}
        last = next(graph.in_order_of_backward())
        #: A gradient with the provenance for those that no rerun comes to.
        found: list[tuple[Tensor, str]] = []
        obstacle = None
        with context.shield():
            if all(self._recall(last, gradient, kinds_of(gradient), True) for _, gradient in bad):
                return

        def differentiate(rerun: Rerun, note: str) -> bool:
            def compare(leaf: Tensor, gradient: Tensor) -> None:
                if id(leaf) in missing and kinds_of(gradient):
                    found.insert(0, (missing.pop(id(leaf)), note))
                    context.plan.emit("reproduced", found[0][0], gradient, note)

            rerun.on_gradient, count = compare, len(found)
            rerun.backward(graph.reached[rerun.call])
            with context.shield():
                found.extend((gradient, note) for _, gradient in rerun.passed_on if kinds_of(gradient))
            if rerun.seed is None:
                for edge, gradient in rerun.passed_on:
                    graph.arrive(edge, gradient)
            return len(found) > count

        with context.session.rewinding():
            drawing: list[KeptCall] = []
            for call in graph.in_order_of_backward():
                if len(missing) == len(bad) and not (found and self._is_given_bad(graph, call)):
                    obstacle = self._with_room(state, call, differentiate, drawing.append) or obstacle
            for call in drawing:
                if not found:
                    self._try_draws(state, call, differentiate, keeps_graph=True, first=0)
        for callee in {call.callee for call in graph.reached}:
            callee.note_rewind()
        if not found:
            self._give_up(last, list(missing.values()), "backward", obstacle)
            return
        with context.shield():
            for gradient in missing.values():
                context.plan.emit("reproduced", gradient, *found[0])
            for _, gradient in bad[:1]:
                self._remember(last, gradient, kinds_of(gradient), True)

    def explain_step(self, state: ThreadState, step: LoggedStep, last: KeptCall, bad: Gradients, uses: Any) -> None:
        """For gradients of a second order. `uses` has those that `autograd.grad` returned, by `id`."""
        context, missing = self._context, {id(leaf): gradient for leaf, gradient in bad}

        def compare(leaf: Tensor, gradient: Tensor | None) -> None:
            if id(leaf) in missing and gradient is not None and kinds_of(gradient):
                context.plan.emit("reproduced", missing.pop(id(leaf)), gradient, "")

        rerun = StepRerun(context, state, step)
        rerun.on_gradient = rerun.on_gradient if uses else compare
        last.callee.note_rewind()
        with context.session.rewinding(), rerun.run(), context.shield():
            for leaf, gradient in bad:
                if isinstance(use := uses.get(id(gradient)), Use):
                    compare(leaf, use.result.again)
        if len(missing) == len(bad):
            obstacle = f"its step lacks {rerun.gaps[0]}" if rerun.gaps else None
            self._give_up(last, list(missing.values()), "backward", obstacle)

    def explain_from_inside(self, state: ThreadState, call: KeptCall, roots: Sequence[Any], bad: Gradients) -> None:
        """A compiled function that calls `backward` itself has a bad loss or, if any are given, bad gradients."""
        context, missing, found = self._context, {id(leaf): gradient for leaf, gradient in bad}, []
        call.learn()

        def prepare(rerun: Rerun, note: str) -> None:
            backwards = itertools.count(1)

            def compare(leaf: Tensor, gradient: Tensor) -> None:
                if id(leaf) in missing and kinds_of(gradient):
                    found.append(missing.pop(id(leaf)))
                    context.plan.emit("reproduced", found[-1], gradient, note)

            def at_backward(again: Sequence[Any], has_run: bool) -> None:
                if has_run is bool(bad) and next(backwards) == call.backwards:
                    with context.shield():
                        for real, other in zip(roots, () if bad else again, strict=False):
                            if kinds_of(other):
                                found.append(real)
                                context.plan.emit("reproduced", real, other, note)
                    raise EndOfRerun

            rerun.on_gradient, rerun.on_backward = compare, at_backward

        call.callee.note_rewind()
        with context.session.rewinding():
            obstacle = self._try_draws(state, call, lambda *_: bool(found), keeps_graph=True, prepare=prepare)
        if not found:
            self._give_up(call, list(missing.values() or roots), "backward" if bad else "forward", obstacle)
        for gradient in missing.values() if found else ():
            context.emit("reproduced", gradient, found[0], "")

    def run_again(self, state: ThreadState, call: KeptCall, seed: int | None) -> None:
        """Its forward, for whoever listens to the operations."""
        with self._context.session.rewinding():
            self._attempt(state, call, lambda *_: True, seed, False, lambda _: None)

    def note_watched(self, call: KeptCall, outputs: list[Tensor]) -> None:
        """What a watched call habitually returns, such as masked logits, then needs no rewind later."""
        for output, kinds in zip(outputs, kinds_of_each(outputs), strict=True):
            if kinds:
                self._remember(call, output, kinds, False)
            if kinds & NAN and not any(map(self._context.is_marked, call.inputs)):
                call.callee.note_rewind()

    def _with_room(
        self,
        state: ThreadState,
        call: KeptCall,
        then: Callable[[Rerun, str], bool],
        on_other_draws: Callable[[KeptCall], None],
    ) -> str | None:
        """Its graph gives way to the real gradients: always on the host, where to run out may end the process."""
        size = 0
        with self._context.shield():
            size = call.callee.bytes_of_gradients()
        ways = (0,) if size < LEAST_FOR_ROOM else (0, size) if call.callee.devices else (size, 0)
        for spills in ways:
            _, obstacle = self._attempt(state, call, then, None, True, on_other_draws, spills=spills)
            # `torch.func` refuses the hooks that spilling needs.
            if not (obstacle and (spills or obstacle is _NO_ROOM)):
                break
        return obstacle

    def _try_draws(
        self,
        state: ThreadState,
        call: KeptCall,
        then: Callable[[Rerun, str], bool],
        keeps_graph: bool,
        prepare: Callable[[Rerun, str], None] | None = None,
        first: int | None = None,
    ) -> str | None:
        """Returns why the call could not be run, if it could not."""
        drawing: list[KeptCall] = []
        for seed in _seeds(first):
            is_done, obstacle = self._attempt(state, call, then, seed, keeps_graph, drawing.append, prepare)
            if is_done or obstacle or not drawing:
                return obstacle
        return None

    def _attempt(
        self,
        state: ThreadState,
        call: KeptCall,
        then: Callable[[Rerun, str], bool],
        seed: int | None,
        keeps_graph: bool,
        on_other_draws: Callable[[KeptCall], None],
        prepare: Callable[[Rerun, str], None] | None = None,
        spills: int = 0,
    ) -> tuple[bool, str | None]:
        rerun, note = Rerun(self._context, state, call, seed), "" if seed is None else _OTHER_DRAWS
        if call.has_lost_an_input:
            note = f"{note} {_OTHER_INPUTS}".lstrip()
        if prepare:
            prepare(rerun, note)
        try:
            with rerun.isolated():
                rerun.forward(keeps_graph, spills)
                is_done = then(rerun, note)
        except CannotRerun as reason:
            return False, str(reason)
        except (NeedsGraph, Exception) as error:
            if getattr(error, "reaches_program", False):
                raise
            if has_run_out(error):
                return False, _NO_ROOM
            if not keeps_graph:  # `torch.func` refuses hooks on saved tensors, too.
                return self._attempt(state, call, then, seed, True, on_other_draws, prepare)
            return False, f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        call.seed = seed if is_done else call.seed
        call.callee.uses_other_generators |= call.lacks_draws
        if call.has_compiled and rerun.has_drawn:
            on_other_draws(call)
        return is_done, None

    def _unexplained(self, tensors: list[Tensor]) -> dict[int, int]:
        """By position, the kinds of non-finite value in those that the engine knows nothing of."""
        kinds = enumerate(kinds_of_each(tensors))
        return {at: each for at, each in kinds if each and not self._context.is_marked(tensors[at])}

    def _is_given_bad(self, graph: Graph, call: KeptCall) -> bool:
        with self._context.shield():
            return any(kinds_of_each([each for gradients in graph.reached[call].values() for each in gradients]))
        return False

    def _remember(self, call: KeptCall, tensor: Tensor, kinds: int, is_gradient: bool) -> None:
        values = [value for kind, value in zip(KINDS, (math.nan, math.inf, -math.inf), strict=True) if kind & kinds]
        sample = call.callee.samples[is_gradient, kinds] = torch.tensor(values, device="cpu", dtype=torch.float32)
        self._context.plan.emit("reproduced", sample, tensor, None)

    def _recall(self, call: KeptCall, tensor: Tensor, kinds: int, is_gradient: bool) -> bool:
        """A mask comes out of every call, and so may a NaN that the program deals with. Neither is worth a rewind."""
        sample = call.callee.samples.get((is_gradient, kinds))
        is_mask = kinds == KINDS[2] and not is_gradient
        if sample is None or not (is_mask or call.callee.is_rewound_too_often):
            return False
        self._context.plan.emit("reproduced", tensor, sample, None)
        return True

    def _give_up(self, call: KeptCall, tensors: list[Tensor], phase: str, obstacle: str | None) -> None:
        name = call.callee.name if phase == "forward" else f"the backward of {call.callee.name}"
        why = _OTHER_NUMBERS if call.lacks_draws else _NOT_WHEN_EAGER if call.has_compiled else _NOT_AGAIN
        why = _NOT_ON_OTHER_INPUTS if call.has_lost_an_input else why
        why = f"and could not be run again, because {obstacle}" if obstacle else why
        call.callee.obstacle = call.callee.obstacle or obstacle
        cause, is_shared = f"{name} made it, {why}", self.is_data_parallel
        self._context.emit("unexplained", Unexplained(tensors, call.callee.name, call.site, phase, cause, is_shared))


def _seeds(first: int | None) -> Iterator[int | None]:
    """None stands for the draws that the real call began with."""
    if first is None:
        yield None
    deadline = monotonic() + _SECONDS_OF_OTHER_DRAWS
    yield from itertools.takewhile(lambda _: monotonic() < deadline, range(_MOST_OTHER_DRAWS))
