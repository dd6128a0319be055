"""Making the record of a birth, with copies of its operands within a fixed allowance."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from ...base.hits import Operand
from ...base.session import Session
from ...ops.facts import operand_of
from ...ops.finite import dense
from ...ops.operation import Operation, Output
from . import causes, data_text, fixes
from .provenance import Birth, Source

MAX_BYTES_EACH = 1 << 20
MAX_BYTES = 8 << 20
MAX_BIRTHS = 64
#: At one site, where a harmless NaN may be born in every step.
MAX_OF_EARLIER_STEPS = 4
_DATA = "the NaN was in the data when it came in, from NumPy, Python, a checkpoint or a worker"


def birth_at(operation: Operation, source: Source, cause: str) -> Birth:
    name = operation.forward_op or operation.name
    birth = Birth(source, name, operation.site, operation.phase, operation.step, operation.address, cause)
    birth.live_stack = operation.live_stack if operation.forward_op else None
    return birth


class Births:
    """Those that are explained, and keep their operands."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept: deque[tuple[Birth, int]] = deque()
        self._bytes = 0

    def computed(self, operation: Operation, output: Output, kind: int, fresh: Tensor | None) -> Birth:
        cause = causes.explain(operation, output, kind, fresh)
        operation.cause = cause.text
        birth = birth_at(operation, Source.COMPUTED, cause.text)
        birth.fix, birth.is_singular, birth.is_log_of_zero = cause.fix, cause.is_singular, cause.is_log_of_zero
        birth.is_zero_over_zero, birth.is_partial = cause.is_zero_over_zero, cause.is_partial
        birth.is_of_counts, birth.had_autograd = cause.is_of_counts, torch.is_grad_enabled()
        birth.is_scaled = operation.program.loss_scale.is_applied and not cause.is_singular
        forward = self._forward_of(birth) if operation.forward_op else None
        if forward is not None:  # The operands of a gradient's formula mean nothing to the user.
            birth.cause = f"{forward.cause}; the backward of {birth.op} then made the gradient non-finite"
            birth.fix, birth.inputs, birth.outputs = forward.fix, forward.inputs, forward.outputs
            birth.fix += f" {fixes.UNSELECTED}" * (forward.is_zero_over_zero or not forward.fix)
            operation.cause, birth.fix = birth.cause, birth.fix.strip()
            self._keep(birth, birth.inputs, birth.outputs)
            return birth
        with operation.program.faults:
            self._keep(birth, *operation.live_operands(output))
        return birth

    def in_data(self, operation: Operation, tensor: Tensor, count: int) -> Birth:
        """`count` is how many tensors the line has made, or 0 where this one was met later."""
        birth = birth_at(operation, Source.DATA, _DATA)
        birth.fix = fixes.DATA
        with operation.program.faults:
            birth.cause += causes.whereabouts(tensor)
            birth.batch = data_text.batch_of(count) if count else ""
            name, _ = operation.program.modules.member_in(tensor)
            self._keep(birth, (operand_of(name or "data", tensor),), ())
        return birth

    def with_data(self, operation: Operation, birth: Birth, tensor: Tensor, count: int) -> None:
        """For an Inf. It keeps no copy, since a mask may come with every batch."""
        birth.is_loaded, birth.cause, birth.fix = True, _DATA.replace("the NaN", "an Inf"), fixes.DATA
        with operation.program.faults:
            birth.batch = data_text.batch_of(count)

    def _forward_of(self, birth: Birth) -> Birth | None:
        """The birth in the very operation whose backward this one is in."""
        earlier = (each for each, _ in reversed(self._kept) if each.step == birth.step and each.phase == "forward")
        return next((each for each in earlier if each.site.stack is birth.site.stack and each.op == birth.op), None)

    def _keep(self, birth: Birth, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> None:
        """Gives the birth its operands. Those too large, and those of the oldest births, keep only their summaries."""
        keep = _copied if any(trigger.shows_values for trigger in self._session.triggers) else _summary_of
        birth.inputs, birth.outputs = tuple(map(keep, inputs)), tuple(map(keep, outputs))
        size = sum(each.value.nbytes for each in birth.inputs + birth.outputs if isinstance(each.value, Tensor))
        self._kept.append((birth, size))
        self._bytes += size
        alike = [each for each in self._kept if each[0].site is birth.site and each[0].step < birth.step]
        for repeated in alike[:-MAX_OF_EARLIER_STEPS]:
            self._drop(repeated)
        while self._kept and (self._bytes > MAX_BYTES or len(self._kept) > MAX_BIRTHS):
            self._drop(self._kept[0])

    def _drop(self, kept: tuple[Birth, int]) -> None:
        birth, size = kept
        self._kept = deque(each for each in self._kept if each is not kept)
        self._bytes -= size
        birth.inputs, birth.outputs = tuple(map(_summary_of, birth.inputs)), tuple(map(_summary_of, birth.outputs))


def _summary_of(operand: Operand) -> Operand:
    return replace(operand, value=None)


def _copied(operand: Operand) -> Operand:
    if not isinstance(operand.value, Tensor):
        return operand if isinstance(operand.value, int | float | str) else _summary_of(operand)
    values = dense(operand.value) if operand.value.numel() <= MAX_BYTES_EACH else None
    fits = values is not None and values.nbytes <= MAX_BYTES_EACH
    return replace(operand, value=values.to("cpu", copy=True) if values is not None and fits else None)
