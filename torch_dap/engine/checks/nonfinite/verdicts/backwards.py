"""A bad loss or gradient is harmless if the program skips the step, so its verdict waits for what comes next."""

import inspect
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.optim import Optimizer

from .....tensors import torch_internals as internals
from .....tensors.references import TensorRef, reference_to
from .....tensors.values import readable
from ....base.hits import Trigger
from ....base.stacks import is_users_file
from ....context import Context
from ....ops.finite import all_finite, kinds_of_each
from ....ops.operation import Operation
from ....ops.thread_state import ThreadState
from ....ops.training import Backward, Update, leaves_under
from .. import blame
from ..harm import Harm, HarmFinder, Reach
from ..report import HarmReports
from .tests import Tests
from .training import Training

#: A loss that has shrunk this much while its backward kept overflowing is being scaled down by the program.
_BACKED_OFF = 32


@dataclass(eq=False)
class _Waiting:
    harm: Harm
    state: ThreadState
    #: Those whose gradients are bad. Where only the loss was, all that it gave one to.
    parameters: list[TensorRef]
    has_bad_gradients: bool
    #: An Inf in the loss may turn into a NaN in backward, which is then another line's birth.
    gradients_line: object
    #: Where the gradients were zero from the start, their versions then.
    versions_at_zero: list[int | None] | None
    #: The size of the loss.
    size: float
    #: How often the program had tested the value when backward returned.
    tests: int
    #: Its backward ran inside an optimizer's step, as a closure's does.
    was_in_update: bool
    #: A later backward has found it tested and not cleared.
    was_counted: bool = False
    #: A forked child has a copy, which is not its business.
    process: int = field(default_factory=os.getpid)

    def living(self) -> list[Tensor]:
        return [each for reference in self.parameters if (each := reference.get()) is not None]

    def gradients(self) -> list[Tensor]:
        return [gradient for each in self.living() if (gradient := each.grad) is not None]

    def is_cleared(self, is_update: bool = False) -> bool:
        gradients = self.gradients()
        if gradients and self.versions_at_zero is not None:
            is_untouched = self.versions_at_zero == list(map(internals.version_of, gradients))
            if is_update or is_untouched:
                return False
        return _are_zero(gradients)

    def is_cleaned(self) -> bool:
        return self.has_bad_gradients and not any(kinds_of_each(self.gradients()))

    def seems_skipped(self) -> bool:
        """When no step is going to show it."""
        return self.was_tested or self.was_counted or self.is_cleared() or self.is_cleaned()

    @property
    def was_tested(self) -> bool:
        return self.harm.birth is not None and self.harm.birth.tests > self.tests


@dataclass
class _InARow:
    parameters: set[int]
    first_size: float
    count: int = 0


class Backwards:
    def __init__(
        self, context: Context, finder: HarmFinder, reports: HarmReports, training: Training, tests: Tests
    ) -> None:
        self._tests = tests
        self._context = context
        self._finder = finder
        self._reports = reports
        self._training = training
        #: All by origin line.
        self._waiting: dict[object, _Waiting] = {}
        #: Cleared between two calls of a closure. The optimizer may have used them first, which its result will show.
        self._cleared_in_update: dict[object, _Waiting] = {}
        self._in_a_row: dict[object, _InARow] = {}
        #: The update that is running, if only its operations can show whether it applies a bad gradient.
        self._opaque: Update | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._cleared_in_update or self._in_a_row)

    def forget(self) -> None:
        self._waiting.clear()
        self._cleared_in_update.clear()
        self._in_a_row.clear()
        self._opaque = None

    def before_backward(self, backward: Backward, bad_loss: Harm | None) -> None:
        for waiting in self._all() if backward.accumulates else ():
            if waiting.is_cleared() or waiting.is_cleaned():
                if waiting.was_in_update and backward.state.in_optimizer:
                    self._cleared_in_update.setdefault(waiting.harm.line, self._waiting.pop(waiting.harm.line))
                else:
                    self._skipped(waiting)
            elif waiting.was_tested:  # It may be skipping without ever clearing, or only logging.
                waiting.tests = waiting.harm.birth.tests if waiting.harm.birth else 0
                waiting.was_counted = True
                self._count(waiting)
        if bad_loss is not None:
            bad_loss = self._met(bad_loss)
            leaves = leaves_under(backward.roots)
            # Reentrant checkpointing hides its parameters until backward has run.
            if self._may_wait(backward.state) and (self._training.holds(leaves) or self._training.has_optimizer()):
                backward.memo[self] = bad_loss
                self._reports.report(bad_loss, backward.state, only_live=True)
            else:
                self._reports.report(bad_loss, backward.state)

    def after_backward(self, backward: Backward, bad_gradient: Harm | None) -> None:
        bad_gradient = bad_gradient and self._met(bad_gradient)
        harm: Harm | None = backward.memo.get(self) or bad_gradient
        if harm is None:
            return
        parameters = backward.parameters
        holders = [each for each in parameters if each.grad is not None]
        gradients = [gradient for each in holders if (gradient := each.grad) is not None]
        bad = [each for each, kinds in zip(holders, kinds_of_each(gradients), strict=True) if kinds] or backward.spoiled
        if not (self._may_wait(backward.state) and self._training.holds(bad or parameters)):
            self._reports.report(harm, backward.state)
            return
        # The step began unheard if all had long been calm.
        self._opaque = backward.state.closure_of or self._opaque
        if harm.line not in self._waiting:
            self._waiting[harm.line] = _Waiting(
                replace(harm, tensor=None) if harm is bad_gradient else harm,
                backward.state,
                list(map(reference_to, bad or parameters)),
                bool(bad),
                (bad_gradient or harm).line,
                list(map(internals.version_of, gradients)) if not bad and _are_zero(gradients) else None,
                sum(abs(values.item()) for loss in backward.losses if (values := readable(loss)) is not None),
                harm.birth.tests if harm.birth else 0,
                backward.state.in_optimizer,
            )
        self._reports.report(bad_gradient, backward.state, only_live=True)

    def before_update(self, update: Update, saw_something: bool) -> None:
        optimizer = update.optimizer
        if not (update.has_closure or self._waiting or saw_something):
            return
        if getattr(optimizer, "found_inf", False):  # A fused optimizer skips inside its step.
            self.refuse(update)
            return
        if update.has_closure or (self._context.plan.needs_mode and _may_skip_inside(optimizer)):
            self._opaque = update
        elif (harm := self._finder.of_gradients(update.with_gradients, at_update=True)) is not None:
            self._applied(harm, update)
        else:
            self._settle(update)

    def before_write(self, operation: Operation) -> None:
        update = self._opaque
        if update is not None and operation.phase == "optimizer":
            harm = self._finder.of_coming_write(operation, update.optimizer)
            if harm is not None:
                self._opaque = None
                self._applied(harm, update, operation)

    def after_update(self, update: Update, is_spoiled: bool) -> None:
        was_opaque, self._opaque = self._opaque is update, None
        if is_spoiled:
            self._waiting.clear()
            self._cleared_in_update.clear()
            return
        if was_opaque:
            self._settle(update)
        while self._cleared_in_update:
            self._skipped(self._cleared_in_update.popitem()[1])
        if self._in_a_row and _has_learnt(update):
            held = set(map(id, update.parameters))
            self._in_a_row = {line: each for line, each in self._in_a_row.items() if not each.parameters & held}

    def refuse(self, update: Update | None = None) -> None:
        """GradScaler has skipped a step."""
        for waiting in self._all(update):
            if waiting.has_bad_gradients:
                self._skipped(waiting)

    def explains(self, skips: int) -> bool:
        """Whether one line is known to be behind that many skipped steps."""
        return any(row.count >= skips for row in self._in_a_row.values())

    def unresolved(self) -> list[tuple[Harm, ThreadState]]:
        """The program is ending, or failing."""
        found = []
        for waiting in self._all():
            if waiting.seems_skipped():
                self._skipped(waiting)
            else:
                found.append((self._described(waiting, "No optimizer's step followed."), waiting.state))
        self._waiting.clear()
        return found

    def offer_to(self, triggers: Sequence[Trigger]) -> None:
        """They are about to be removed, though the program goes on."""
        for waiting in self._all():
            if not waiting.seems_skipped():
                self._reports.report(self._described(waiting, ""), waiting.state, among=triggers)

    def _may_wait(self, state: ThreadState) -> bool:
        """In a closure, with no operation watched, the next event comes after the weights have changed."""
        return self._context.plan.needs_mode or not state.in_optimizer

    def _met(self, harm: Harm) -> Harm:
        self._training.last_bad_step = self._context.session.step
        if harm.birth is not None:
            harm.birth.reached_backward = True
        return self._reports.kept(harm)

    def _all(self, update: Update | None = None) -> list[_Waiting]:
        """With an update, those that its optimizer has a part in."""
        found = [each for each in list(self._waiting.values()) if each.process == os.getpid()]
        if update is None or not found:
            return found
        held = set(map(id, update.parameters))
        return [each for each in found if any(id(parameter) in held for parameter in each.living())]

    def _settle(self, update: Update) -> None:
        """The update puts nothing non-finite in the weights."""
        for waiting in self._all(update):
            if waiting.is_cleared(is_update=True) or waiting.is_cleaned():
                self._skipped(waiting)
            elif not waiting.has_bad_gradients:
                del self._waiting[waiting.harm.line]
                note = "The gradients are finite, and the optimizer's step took no notice."
                self._reports.report(self._described(waiting, note), update.state)
            elif set(map(id, waiting.living())) <= set(map(id, update.parameters)):
                self._skipped(waiting)  # The optimizer has left them out itself.

    def _applied(self, harm: Harm, update: Update, operation: Operation | None = None) -> None:
        """Told as it was first seen, at backward."""
        self._cleared_in_update.clear()
        first = next((each for each in self._all() if harm.line in (each.harm.line, each.gradients_line)), None)
        for waiting in [*self._all(update), *([first] if first else [])]:
            self._waiting.pop(waiting.harm.line, None)
        if first is not None:
            place = self._context.session.scope.blame(self._context.stack_here())
            harm = self._described(first, f"The optimizer's step at {place} was about to put it in the weights.")
        self._reports.report(replace(harm, reach=Reach.WEIGHTS), update.state, during=operation)

    def _described(self, waiting: _Waiting, note: str) -> Harm:
        harm = waiting.harm
        if harm.tensor is None and (again := self._finder.of_gradients(waiting.living(), at_update=True)):
            harm = replace(harm, tensor=again.tensor)
        return replace(harm, note=note)

    def _skipped(self, waiting: _Waiting) -> None:
        self._waiting.pop(waiting.harm.line, None)
        self._cleared_in_update.pop(waiting.harm.line, None)
        note = "The program kept it out of the weights."
        self._reports.warn("step-skipped", replace(waiting.harm, note=note))
        self._tests.note_dropped(waiting.harm)
        self._count(waiting)

    def _count(self, waiting: _Waiting) -> None:
        harm, birth = waiting.harm, waiting.harm.birth
        row = self._in_a_row.setdefault(harm.line, _InARow(set(map(id, waiting.living())), waiting.size))
        row.count += 1
        is_overflow = birth is None or not birth.is_singular
        if is_overflow and math.isfinite(row.first_size) and 0 < waiting.size * _BACKED_OFF < row.first_size:
            row.count, row.first_size = 1, waiting.size
        if row.count >= blame.SKIPS_IN_A_ROW:
            note = f"That has made the program skip {row.count} steps in a row, so it is not learning."
            self._reports.report(self._described(waiting, note), waiting.state)


def _may_skip_inside(optimizer: Optimizer) -> bool:
    """A step or a hook of the user's own may test the gradients first."""
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    return code is None or is_users_file(code.co_filename) or internals.has_other_step_hooks(optimizer)


def _are_zero(gradients: list[Tensor]) -> bool:
    return not any(values is not None and bool(values.any()) for values in map(readable, gradients))


def _has_learnt(update: Update) -> bool:
    gradients = ([gradient] for each in update.with_gradients if (gradient := each.grad) is not None)
    was_refused = getattr(update.optimizer, "found_inf", False)
    return not was_refused and any(all_finite(each) and not _are_zero(each) for each in gradients)
