"""Takes the losses and gradient norms for a report's history, in steps whose every operation is watched."""

import math
from typing import Any

from ...tensors.references import references_to
from ...tensors.torch_internals import version_of
from ..ops.finite import measure, read, sums_of
from ..ops.program import Program
from ..ops.training import Backward, Update


class WatchedSteps:
    def __init__(self, program: Program) -> None:
        self._program = program
        #: The program clips, unscales or adds up gradients, so at the update they are not what backward made.
        self._changes_gradients = False

    def note_loss(self, backward: Backward) -> bool:
        """True shows that it has one loss, which is finite."""
        loss = backward.losses[0] if len(backward.losses) == 1 else None
        shown = loss if backward.unscaled_loss is None else backward.unscaled_loss
        if shown is None or not (sums := sums_of([shown])):
            return False
        (value,) = read(sums)
        self._program.history.note(self._program.session.step, value, (), ())
        return shown is loss and math.isfinite(value)

    def after_backward(self, backward: Backward) -> None:
        if self._changes_gradients and backward.accumulates:
            gradients: list[Any] = [each.grad for each in backward.parameters]
            scale = self._program.loss_scale.factor() or math.nan
            norms = [each / scale for each in read(measure(gradients))]
            self._program.history.note(self._program.session.step, None, references_to(backward.parameters), norms)

    def after_update(self, update: Update) -> None:
        """Here the norms are mostly known already, and no graph has to be walked."""
        if self._changes_gradients:
            return
        parameters, norms = update.gradient_norms
        first = parameters[0].grad if parameters else None
        if self._program.loss_scale.is_on or (first is not None and version_of(first)):
            self._changes_gradients = True
        else:
            self._program.history.note(self._program.session.step, None, references_to(parameters), norms)
