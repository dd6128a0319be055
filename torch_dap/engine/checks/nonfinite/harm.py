"""The places where a non-finite value spoils the model or makes the program fail. The rules are in `blame`."""

import dis
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import TracebackType

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ....tensors.torch_internals import version_of
from ...base.scope import EVERYWHERE
from ...base.stacks import Author, Place, Stack, place_of, program_frames
from ...base.syntax import locals_of
from ...context import Context
from ...ops.finite import KINDS, NEGATIVE_INF, all_finite, kinds_of, memory_of
from ...ops.operation import Operation, Output
from ...ops.table import Role, tensors_in
from ...ops.thread_state import ThreadState
from . import blame
from .provenance import Birth, Provenance, Provenances
from .store import Store

#: A value's kind and provenance, and the thread's count of operations at the time.
_Recent = weakref.WeakKeyDictionary[ThreadState, tuple[int, Provenance, int]]


class Reach(IntEnum):
    """How far a value has come. A line is reported again when one of its values reaches the weights."""

    #: It has left its tensor or decided something, which need not end a job that is training well.
    READ = 0
    FAILURE = 1
    WEIGHTS = 2


@dataclass
class Harm:
    kind: int
    #: None when no operation was watched.
    provenance: Provenance | None
    #: Completes "NaN ...", as in "reached the loss".
    what: str
    tensor: Tensor | None = None
    #: What to call the tensor among the live operands.
    label: str = "value"
    param: str | None = None
    operation: Operation | None = None
    reach: Reach = Reach.FAILURE
    #: Where and when it happened, for one that is reported later.
    stack: Stack | None = None
    step: int | None = None
    #: For a received value, what its sender had said by then.
    announcement: str | None = None
    #: A sentence on what became of it.
    note: str = ""
    #: Where `tensor` is a copy of the loss: the loss itself, which a trace knows the producer of, and its version.
    original: tuple[Tensor, int | None] | None = None

    @property
    def subject(self) -> Tensor | None:
        is_unchanged = self.original is not None and version_of(self.original[0]) == self.original[1]
        return self.original[0] if self.original and is_unchanged else self.tensor

    @property
    def birth(self) -> Birth | None:
        return self.provenance.birth if self.provenance else None

    @property
    def line(self) -> Place | None:
        return EVERYWHERE.blame(self.provenance.birth.site.stack) if self.provenance else None


class HarmFinder:
    """Each method returns the harm that it found, or None."""

    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._store = store
        #: The value that each thread tested last, and the one that its linear algebra passed on last.
        self._last_tested: _Recent = weakref.WeakKeyDictionary()
        self._last_passed_on: _Recent = weakref.WeakKeyDictionary()
        #: The last overflow that reached a gradient under GradScaler.
        self._overflow: tuple[int, Provenance] | None = None

    def of_coming_write(self, operation: Operation, optimizer: Optimizer | None = None) -> Harm | None:
        """Before an operation puts an operand's NaN in a parameter that is being trained, or in optimizer state."""
        info = operation.info
        if not (info.role is Role.ARITHMETIC or info.is_cast) or operation.arguments.get("found_inf"):
            return None
        targets = [tensor for name, tensor, _ in info.written(operation.args, operation.kwargs) if name != "grads"]
        written = set(map(id, targets))
        operands = [each for each in tensors_in([*operation.arguments.values()]) if id(each) not in written]
        rule = None if optimizer else blame.harms_a_weight
        bad = ((each, blame.worst(self._store.provenances_of(each), rule, not optimizer)) for each in operands)
        operand, found = next((each for each in bad if each[1]), (None, None))
        if found is None:
            return None
        if optimizer is not None:
            held = _storages_of(optimizer)
            is_kept = any(
                (memory := memory_of(each)) is not None and id(memory.untyped_storage()) in held for each in targets
            )
            what = "was about to enter the weights in the optimizer's step"
            return Harm(*found, what, operand, reach=Reach.WEIGHTS) if is_kept else None
        for name, member in map(self._context.modules.member_in, targets):
            if isinstance(member, Parameter) and member.grad is not None:
                name = name or self._name_of(member)
                what = f"reached {name or 'a parameter'} in an update"
                return Harm(*found, what, operand, "value", name, operation, Reach.WEIGHTS)
        return None

    def of_write(self, operation: Operation, output: Output, provenances: Provenances) -> Harm | None:
        """An update made by hand. A value born in this very write may yet be cleaned, so it waits for the step."""
        found = blame.worst(provenances, blame.harms_a_weight)
        if found is None or operation.phase == "optimizer":
            return None
        name, member = self._context.modules.member_in(output.tensor)
        if isinstance(member, Parameter) and (member.grad is not None or not output.new):
            name = name or self._name_of(member)
            what = f"reached {name or 'a parameter'} in an update"
            return Harm(*found, what, member, "value", name, operation, Reach.WEIGHTS)
        found = blame.worst(provenances, blame.harms_a_buffer)
        is_buffer = name and not isinstance(member, Parameter)
        if found and is_buffer and (operation.info.updates_statistics or not output.new):
            return Harm(*found, self._reached_buffer(member), member, operation=operation, reach=Reach.WEIGHTS)
        return None

    def of_failure(self, operation: Operation, error: BaseException) -> Harm | None:
        name = operation.info.known_as
        is_about_values = blame.is_about_values(error) or name == "assert_async"
        if not (is_about_values or blame.refuses_a_number(error)):
            return None
        failure = (
            "fail a device-side assert" if blame.is_an_assert(error) else f"raise {type(error).__name__.lstrip('_')}"
        )
        # Linear algebra computes first and raises in a second operation, which sees only a status.
        called = str(operation.arguments.get("api_name", operation.name)).rpartition(".")[2]
        what = f"made {called} {failure}"
        for _, value in operation.inputs:
            is_suspect = isinstance(value, Tensor) and (is_about_values or not value.dim())
            if is_suspect and (found := blame.worst(self._store.provenances_of(value))):
                return Harm(*found, what, value, operation=operation)
        recent = (self._last_tested if name == "assert_async" else self._last_passed_on).get(operation.state)
        if recent and name in ("assert_async", "linalg_check_errors") and operation.index - recent[2] <= 8:
            return Harm(recent[0], recent[1], what, operation=operation)
        return None

    def of_uncaught(self, state: ThreadState, error: BaseException) -> Harm | None:
        if state not in self._last_tested or not _was_raised_on_purpose(error):
            return None
        kind, provenance, count = self._last_tested[state]
        if state.count - count > blame.OPERATIONS_AFTER_A_TEST:
            return None
        return Harm(kind, provenance, f"was tested just before the program raised {type(error).__name__}")

    def of_loss(self, losses: Sequence[Tensor]) -> Harm | None:
        found = self._first_bad(losses, scan_all=True)
        return found and Harm(found[1], found[2], "reached the loss", losses[found[0]], "loss")

    def of_gradients(self, parameters: Sequence[Tensor], at_update: bool = False) -> Harm | None:
        """At an update, the time has passed in which GradScaler could have skipped them."""
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        is_scaled = self._context.loss_scale.is_on and not at_update
        if is_scaled and not self._context.plan.needs_mode:
            return None
        found = self._first_bad(gradients, excuses_scaled=not at_update)
        if found is None or (is_scaled and found[2] is None):
            return None
        name = self._name_of(parameters[found[0]])
        what = f"reached the gradient of {name or 'a tensor that requires one'}"
        return Harm(found[1], found[2], what, gradients[found[0]], "grad", name)

    def of_update(self, parameters: Sequence[Tensor], states: Sequence[tuple[Tensor, str, Tensor]]) -> Harm | None:
        parameters = [each for each in parameters if not self._holds_only_a_mask(each)]
        found = self._first_bad([*parameters, *(value for _, _, value in states)], excuses_scaled=False)
        if found is None:
            return None
        position, kind, provenance = found
        if position < len(parameters):
            name = self._name_of(parameters[position])
            what = f"reached {name or 'a parameter'} in the optimizer's step"
            return Harm(kind, provenance, what, parameters[position], "parameter", name, reach=Reach.WEIGHTS)
        parameter, key, value = states[position - len(parameters)]
        name = self._name_of(parameter)
        what = f"reached the optimizer's {key} for {name or 'a parameter'}"
        return Harm(kind, provenance, what, value, key, name, reach=Reach.WEIGHTS)

    def of_buffers(self) -> Harm | None:
        for _, _, _, tensor in self._context.modules.members():
            if not isinstance(tensor, Parameter) and (
                found := blame.worst(self._store.provenances_of(tensor), blame.harms_a_buffer)
            ):
                return Harm(*found, self._reached_buffer(tensor), tensor, "buffer", reach=Reach.WEIGHTS)
        return None

    def of_scaler(self, skips_in_a_row: int, scale: float) -> Harm | None:
        if not blame.scaler_gave_up(skips_in_a_row, scale):
            return None
        kind, provenance = self._overflow or (KINDS[1], None)
        what = f"made GradScaler skip {skips_in_a_row} steps in a row, down to a scale of {scale:g},"
        return Harm(kind, provenance, what)

    def note_passed_on(self, operation: Operation, provenances: Provenances) -> None:
        if operation.info.known_as.startswith("linalg_"):
            self._last_passed_on[operation.state] = (*next(iter(provenances.items())), operation.index)

    def note_tested(self, state: ThreadState, kind: int, provenance: Provenance) -> None:
        self._last_tested[state] = (kind, provenance, state.count)

    def forget_recent(self) -> None:
        """Counts of operations are beginning again."""
        self._last_tested.clear()
        self._last_passed_on.clear()

    def forget(self) -> None:
        self.forget_recent()
        self._overflow = None

    def _first_bad(
        self, tensors: Sequence[Tensor], scan_all: bool = False, excuses_scaled: bool = True
    ) -> tuple[int, int, Provenance | None] | None:
        """The position, kind and provenance of a non-finite value, whatever its source, that no scaler will handle."""
        suspects = (
            tensors if scan_all or not self._context.plan.needs_mode else list(filter(self._store.knows, tensors))
        )
        if all_finite(suspects):
            return None
        found, unexplained = [], None
        for position, tensor in enumerate(tensors):
            provenances = self._store.provenances_of(tensor)
            if worst := blame.worst(provenances, excuses_scaled=excuses_scaled):
                found.append((position, *worst))
            elif provenances:
                self._overflow = next(iter(provenances.items()))
            elif unexplained is None and (kinds := kinds_of(tensor)):
                unexplained = (position, kinds & -kinds, None)
        # Unwatched code may have spread a value whose line is known, as compiled clipping does.
        blamed = blame.first_to_blame(provenance for _, _, provenance in found)
        return next((each for each in found if each[2] is blamed), unexplained)

    def _holds_only_a_mask(self, parameter: Tensor) -> bool:
        provenances = self._store.provenances_of(parameter) if self._store.knows(parameter) else {}
        is_mask = bool(provenances) and all(blame.is_kept_mask(*each) for each in provenances.items())
        return is_mask and kinds_of(parameter) == NEGATIVE_INF

    def _reached_buffer(self, buffer: Tensor) -> str:
        name, owner = next((name, owner) for name, owner, _, each in self._context.modules.members() if each is buffer)
        kind = type(owner).__name__
        variable = None if "." in name else _variable_holding(owner)
        return f"reached the buffer {f'{variable}.' if variable else ''}{name} of {kind}"

    def _name_of(self, parameter: Tensor) -> str | None:
        return self._context.modules.names_by_id([parameter]).get(id(parameter)) or _variable_holding(parameter)


def _variable_holding(value: object) -> str | None:
    """For a parameter that belongs to no module, or a module that is called on its own."""
    for frame in program_frames(sys._getframe(1)):
        if place_of(frame).author is Author.USER:
            variables = (*locals_of(frame).items(), *frame.f_globals.items())
            return next((name for name, each in variables if each is value and name != "self"), None)
    return None


def _storages_of(optimizer: Optimizer) -> set[int]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states = [list(state.values()) for state in optimizer.state.values() if isinstance(state, dict)]
    memories = map(memory_of, tensors_in([parameters, states]))
    return {id(memory.untyped_storage()) for memory in memories if memory is not None}


def _was_raised_on_purpose(error: BaseException) -> bool:
    """By `raise`, `assert` or `sys.exit`, rather than by an unrelated mistake that happens to follow a test."""
    traceback: TracebackType | None = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    instruction = traceback.tb_frame.f_code.co_code[traceback.tb_lasti]
    return isinstance(error, SystemExit) or instruction == dis.opmap["RAISE_VARARGS"]
