"""The check that explains the program's own exceptions, in their notes."""

from collections import Counter
from collections.abc import Callable

import torch

from ....tensors.devices import has_run_out, is_lost
from ....tensors.summary import type_and_shape
from ...check import Check, Needs
from ...context import Context
from ...ops import lineage
from ...ops.operation import Operation
from ...ops.training import Backward
from ...report import wording
from . import cut_graphs, memory, notes, operands
from .freed_graphs import FreedGraphs
from .inplace import InPlaceWrites

#: A program that tries something and catches the error, again and again, soon stops paying for help.
_MOST_AT_ONE_LINE, _MOST_CENSUSES = 20, 3


class ErrorHelp(Check):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._writes = InPlaceWrites(context)
        self._graphs = FreedGraphs(context)
        self._helped: Counter[object] = Counter()
        #: The message and the help of the last operation that failed.
        self._last: tuple[str, notes.Help | None] = ("", None)

    def needs(self, step: int) -> Needs:
        return Needs(unshielded=("after_backward",), skips_repeats=("after_backward",))

    def reset(self) -> None:
        self._writes.forget()
        self._graphs.forget()
        self._helped.clear()
        self._context.lineage.first_passes.clear()

    def explain(self, error: BaseException) -> notes.Help | None:
        """The help that the exception or its cause has, or else what its traceback shows."""
        self._restore(error)
        if found := notes.note_in_chain(error):
            return found
        if f"{notes.OPENING}DataLoader" in str(
            error
        ):  # A DataLoader has raised a worker's exception again, with its text.
            return notes.worded(self._context.session.step, ["A worker raised this while it made the next batch."])
        if has_run_out(error):
            place = self._context.session.scope.blame(operands.stack_of(error))
            lines = [wording.quoted(f"Memory ran out at {place}", place), *memory.explain(error, self._context)]
        else:
            lines = self._earlier_assert(error) or operands.on_the_line(error, self._context)
        return notes.worded(self._context.session.step, lines) if lines else None

    def tensors_in_question(self, error: BaseException) -> list[torch.Tensor]:
        """Those whose lineage `explain` will ask for."""
        found = None if notes.note_in_chain(error) else operands.line_behind(error)
        return list(found[2].values()) if found else []

    def annotate(self, error: BaseException) -> notes.Help | None:
        """For an exception that is about to be shown, and so was not one of those that the program catches."""
        self._helped.clear()
        note = self.explain(error)
        if note is not None:
            notes.attach(next((each for each in notes.with_causes(error) if notes.note_on(each)), error), note)
        return note

    def before_write(self, operation: Operation) -> None:
        state = operation.state
        may_be_saved = state.forward_sites and state.backward_frame is None
        if may_be_saved and (torch.is_grad_enabled() or not state.in_optimizer):
            self._writes.note_write(operation)

    def after_backward(self, backward: Backward) -> None:
        if not backward.keeps_graph and backward.state.rerun is None:
            self._graphs.note(backward)

    def operation_failed(self, operation: Operation, error: Exception) -> None:
        context = self._context
        if notes.note_on(error):
            return
        if lines := self._earlier_assert(error):
            self._help(error, operation.at, _MOST_AT_ONE_LINE, lambda: lines)
        elif has_run_out(error):
            self._help(error, memory, _MOST_CENSUSES, lambda: _asking(operation) + memory.explain(error, context))
        else:
            self._help(error, operation.at, _MOST_AT_ONE_LINE, lambda: operands.of_operation(operation, error, context))
        self._last = (str(error), notes.note_on(error))
        first = context.lineage.first_passes.get(operation.live_site)
        if first and first[0].step == context.session.step:  # That is no pass to compare a later one with.
            del context.lineage.first_passes[operation.live_site]

    def reproduced(self, real: torch.Tensor, again: torch.Tensor, note: str | None) -> None:
        ours, theirs = lineage.record_of(real), lineage.record_of(again)
        if ours and theirs and ours.site is None and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
            ours.take_past_of(theirs)
            self._writes.note_copy(real, again)

    def failed_again(self, error: BaseException, again: Exception) -> None:
        context = self._context
        self._restore(again)
        if note := notes.note_in_chain(again):
            notes.attach(error, note, context.session.holds_notes)
        elif lines := operands.on_the_line(again, context, context.stack_here().places):
            notes.attach(error, notes.worded(context.session.step, lines), is_held=True)

    def backward_failed(self, backward: Backward, error: BaseException) -> None:
        if notes.note_on(error):
            return
        self._help(
            error,
            self._context.stack_here(),
            _MOST_AT_ONE_LINE,
            lambda: (
                self._writes.explain(backward, error)
                or self._graphs.explain(backward, error)
                or cut_graphs.explain(backward, error, self._context)
            ),
        )

    def _earlier_assert(self, error: BaseException) -> list[str]:
        """A device reports it from some later call, so the traceback shows the wrong line."""
        found = self._context.recent_ranges.culprit() if is_lost(error) else None
        if found is None:
            return []
        name, site, sentence = found
        place = self._context.session.scope.blame(site.stack)
        text = f"The assert failed earlier, in {name} at {place}{wording.within(site.module)}"
        return [wording.quoted(text, place), sentence]

    def _restore(self, error: BaseException) -> None:
        """TorchScript drops the message and the notes of an error that has passed through a dispatch mode."""
        message, note = self._last
        if type(error) is RuntimeError and "TorchScript" in str(error) and str(error).endswith("RuntimeError: \n"):
            error.args = (f"{str(error)[:-1]}{message}\n",)
            if note is not None:
                notes.attach(error, note, is_held=True)

    def _help(self, error: BaseException, key: object, most: int, explain: Callable[[], list[str]]) -> None:
        session = self._context.session
        self._helped[key] += 1
        if self._helped[key] <= most and (lines := explain()):
            notes.attach(error, notes.worded(session.step, lines), session.holds_notes)


def _asking(operation: Operation) -> list[str]:
    forms = [type_and_shape(value) for _, value in operation.inputs if isinstance(value, torch.Tensor)]
    given = f", given {', '.join(forms[:4])}," if forms else ""
    text = f"Memory ran out for {operation.title}{given} at {operation.place}{wording.within(operation.module)}"
    return [wording.quoted(text, operation.place)]
