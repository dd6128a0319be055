"""Telling that an optimizer's step cannot make a non-finite value, so that the mode can be left out of it.

Half the operations of a small model's step are the optimizer's. With ordinary settings and gradients of ordinary
size, torch's own optimizers stay far inside float32, so only their result is checked. Anything doubtful is watched
operation by operation.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim import Optimizer

from ....tensors.values import PLAIN_TYPES
from ...context import Context
from ...ops.bounded_updates import LARGEST_GRADIENT, is_bounded
from ...ops.finite import KINDS, all_finite, kinds_of
from ...ops.training import Update
from .provenance import Birth, Provenance, Source
from .store import Store

_WIDE = {(torch.float32, torch.strided), (torch.float64, torch.strided)}
_GRADIENT, _kind_of = attrgetter("grad"), attrgetter("dtype", "layout")


class TameUpdates:
    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._store = store
        #: For each optimizer, how much had been suspicious by its last step.
        self._suspicion: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def is_tame(self, update: Update) -> bool:
        optimizer = update.optimizer
        suspicion, self._suspicion[optimizer] = self._suspicion.get(optimizer), self._store.suspicious_activity
        if suspicion != self._store.suspicious_activity or not is_bounded(optimizer):
            return False
        parameters, norms = update.gradient_norms
        return sum(norms) < LARGEST_GRADIENT and self._are_tame(parameters)

    def test_result(self, update: Update) -> None:
        """What the unwatched step made after all is blamed on the step as a whole."""
        parameters, _ = update.gradient_norms
        if all_finite(parameters):
            return
        name, context = type(update.optimizer).__name__, self._context
        cause = f"it was made inside {name}.step; add the condition 'new_nan or new_inf' to see how"
        site = update.site
        provenance = Provenance(Birth(Source.COMPUTED, "step", site, "optimizer", context.session.step, None, cause))
        for parameter in parameters:
            kinds = kinds_of(parameter)
            self._store.record(parameter, {kind: provenance for kind in KINDS if kind & kinds})

    def _are_tame(self, parameters: Sequence[Tensor]) -> bool:
        tensors, marked = (*parameters, *map(_GRADIENT, parameters)), self._store.entries
        if not (tensors and PLAIN_TYPES.issuperset(map(type, tensors)) and _WIDE.issuperset(map(_kind_of, tensors))):
            return False
        return not marked or marked.keys().isdisjoint(map(id, map(Tensor.untyped_storage, tensors)))
