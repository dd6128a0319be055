"""Values that were written with no operation to show it: by a foreign kernel, or by the replay of a graph."""

import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ....tensors import devices
from ...context import Context
from ...ops.custom_functions import CustomFunction
from ...ops.finite import KINDS, NAN, all_finite, can_be_nonfinite, kinds_of_each, read, sums_of
from ...ops.operation import Operation
from ...ops.table import tensors_in
from ...ops.thread_state import ThreadState
from ...ops.training import Update
from . import blame
from .propagation import SAVED, Before, Propagation
from .provenance import Birth, Provenance, Provenances, Source, next_serial
from .store import Store

_SAVED = "torch_dap_provenances"
_BY_POINTER = "a kernel that was given its address here wrote it, or left it uninitialised"


@dataclass
class _Launch:
    """The tensors whose addresses have been taken since the thread's last operation."""

    when: tuple[int, int]
    sources: list[Provenance] = field(default_factory=list)
    unwritten: list[Any] = field(default_factory=list)


class UnseenWrites:
    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._store = store
        self._launches: weakref.WeakKeyDictionary[ThreadState, _Launch] = weakref.WeakKeyDictionary()

    def before_function(self, operation: CustomFunction) -> None:
        """A kernel may overwrite its operands, so their sums are taken now. They are read only after a bad result."""
        before: Before = {}
        sums = {}
        for tensor in filter(can_be_nonfinite, tensors_in([*operation.args, *operation.kwargs.values()])):
            if self._store.knows(tensor):
                before[id(tensor)] = self._store.provenances_sent(tensor)
            else:
                sums[id(tensor)] = sums_of([tensor])
        operation.memo[Propagation], operation.memo[self] = before, (sums, next_serial())

    def after_function(self, operation: CustomFunction) -> None:
        """Leaves as its outputs those whose values the operations inside it do not explain."""
        store, before, (sums, began) = self._store, operation.memo[Propagation], operation.memo[self]
        outputs = [output for output in operation.outputs if not self._is_arriving(output.tensor)]
        tensors = [output.tensor for output in outputs]
        held = [0] * len(tensors) if all_finite(tensors) else kinds_of_each(tensors)
        operation.outputs = []
        for output, kinds in zip(outputs, held, strict=True):
            known = store.provenances_of(output.tensor) if kinds else {}
            explained = {kind: each for kind, each in known.items() if kind & kinds and _was_seen(each.birth, began)}
            if sum(explained) != kinds:
                output.is_written = True
                operation.outputs.append(output)
            elif not kinds or store.presumed_of(output.tensor):
                store.record(output.tensor, explained)
        if operation.info.name.endswith(".apply"):
            _leave_for_backward(tensors, before)
        elif operation.node is not None and not any(before.values()) and not self._context.loss_scale.is_applied:
            before[SAVED] = operation.node.metadata.get(_SAVED, {})
        if operation.outputs:
            operation.is_suspect = True
            operation.changed.update(before, (key for key, each in sums.items() if math.isfinite(sum(read(each)))))

    def pointer_taken(self, state: ThreadState, tensor: Tensor) -> None:
        """Fresh memory whose address is taken is about to be filled, from the tensors that are handed over with it."""
        store, when = self._store, (self._context.session.step, state.count)
        if not store.knows(tensor):
            return
        launch = self._launches.get(state)
        if launch is None or launch.when != when:
            launch = self._launches[state] = _Launch(when)
        presumed = store.presumed_of(tensor)
        if presumed and presumed.birth.is_found and store.is_untouched(tensor):
            launch.unwritten.append(store.entry_of(tensor))
        else:
            launch.sources += store.provenances_sent(tensor).values()
        if launch.unwritten:
            source = blame.first_to_blame(each for each in launch.sources if each.birth.source is not Source.DELIBERATE)
            provenance = replace(source, used=True) if source else Provenance(self._kernel_here())
            for entry in launch.unwritten:
                entry.presumed = provenance

    def after_update(self, update: Update) -> None:
        """The fused optimizers of apex, DeepSpeed and bitsandbytes write weights and state by address."""
        optimizer = update.optimizer
        if update.was_unwatched or type(optimizer).__module__.startswith("torch.optim."):
            return
        parameters = update.with_gradients
        state = [value for each in parameters for value in optimizer.state.get(each, {}).values()]
        written = [*parameters, *(() if self._context.missed_some else tensors_in(state))]
        if spoiled := self._unexplained(written):
            gradients = [each.grad for each in parameters if each.grad is not None]
            given = blame.first_to_blame(p for each in gradients for p in self._store.provenances_of(each).values())
            cause = f"it was made inside {type(optimizer).__name__}.step, by a kernel that dispatches no operation"
            birth = self._birth_here(Source.COMPUTED, "step", "optimizer", cause)
            birth.is_unseen = not given and not all_finite(gradients)
            self._record(spoiled, replace(given, used=True) if given else Provenance(birth))

    def after_replay(self, tensors: Sequence[Tensor]) -> None:
        if spoiled := self._unexplained(tensors):
            birth = self._birth_here(Source.UNSEEN, "replay", "forward", "")
            birth.is_unseen = True
            self._record(spoiled, Provenance(birth, used=True))

    def note_read(self, operation: Operation) -> None:
        if devices.has_captured and isinstance(operation.result, float) and math.isnan(operation.result):
            self.after_replay(operation.args[:1])

    def _unexplained(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
        if all_finite(tensors):
            return []
        held = zip(tensors, kinds_of_each(tensors), strict=True)
        return [(tensor, kinds) for tensor, kinds in held if kinds and not self._store.provenances_of(tensor)]

    def _record(self, spoiled: list[tuple[Tensor, int]], provenance: Provenance) -> None:
        for tensor, kinds in spoiled:
            self._store.record(tensor, {kind: provenance for kind in KINDS if kind & kinds})

    def _kernel_here(self) -> Birth:
        birth = self._birth_here(Source.COMPUTED, "kernel", "forward", _BY_POINTER)
        birth.is_found, birth.is_scaled = True, self._context.loss_scale.is_applied
        return birth

    def _birth_here(self, source: Source, op: str, phase: str, cause: str) -> Birth:
        site = self._context.sites.here(sys._getframe(1))
        return Birth(source, op, site, phase, self._context.session.step, None, cause)

    def _is_arriving(self, tensor: Tensor) -> bool:
        presumed = self._store.presumed_of(tensor)
        return presumed is not None and presumed.birth.source is Source.RECEIVED


def _was_seen(birth: Birth, began: int) -> bool:
    """False if its value, or the one that it was made from, only turned up in memory during the call."""
    found = birth.made_from[0] if birth.made_from else birth
    return not (found.is_found and (birth.serial > began or found.op.startswith(("empty", "new_empty"))))


def _leave_for_backward(outputs: Sequence[Tensor], before: Before) -> None:
    """Backward reads what forward saved. Unpacking that a second time would break checkpointing."""
    nans = [each[NAN] for each in before.values() if NAN in each and each[NAN].birth.source is not Source.DELIBERATE]
    saved: Provenances = {NAN: nan} if (nan := blame.first_to_blame(nans)) else {}
    for node in (output.grad_fn for output in outputs if saved and output.grad_fn):
        node.metadata[_SAVED] = saved  # type: ignore[index]
