"""The tensors that a backward gives gradients to. A walk of each graph would cost too much, so they are learnt."""

import weakref
from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter, call, itemgetter
from types import NoneType
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from ...tensors.references import TensorRef, reference_to, references_to
from ...tensors.torch_internals import version_of
from ..ops.training import Backward
from .callees import Callee

_MOST_COMBINATIONS = 64
_Leaf = TypeVar("_Leaf", Tensor, TensorRef)
#: How many calls its callee had been learnt from, its leaves, and perhaps the same as tensors.
_Alone = tuple[int | None, list[TensorRef], list[Any]]
_PARAMETERS, _LESSONS = itemgetter("params"), attrgetter("lessons")
_GRADIENT, _GETTER = attrgetter("grad"), attrgetter("get")


class Leaves:
    def __init__(self) -> None:
        #: For the callees that one backward reaches, what they had learnt by then, and their leaves.
        self._known: dict[frozenset[Callee], tuple[int, dict[TensorRef, None]]] = {}
        #: The same, made ready, for each callee that a backward has reached alone.
        self._alone: dict[Callee, _Alone] = {}
        self._holders: list[weakref.ref[Optimizer]] = []
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, list[TensorRef]] = weakref.WeakKeyDictionary()
        #: The gradients that were bad at the last test, with their versions.
        self._bad: set[tuple[TensorRef, int | None]] = set()

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def knows(self, optimizer: Optimizer) -> bool:
        return self._optimizers.get(optimizer) == _parameters_of(optimizer)

    def note_optimizer(self, optimizer: Optimizer) -> bool:
        """New parameters may belong to new layers, so graphs are walked again. True if it had others before."""
        before, now = self._optimizers.get(optimizer), _parameters_of(optimizer)
        if before != now:
            self._optimizers[optimizer] = now
            self._known.clear()
            self._alone.clear()
        return before is not None and before != now

    def with_gradients(
        self, backward: Backward, callees: frozenset[Callee], between: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`callees` are those that ran unwatched, and `between` the leaves outside them or given to them."""
        leaves = self._of(backward, callees, between) if callees else backward.parameters
        return with_gradients(leaves, list(map(_GRADIENT, leaves)))

    def gradients_of(self, callee: Callee) -> tuple[list[TensorRef], list[Any]] | None:
        """For a backward that reaches only this: its leaves, and their `grad`. None if its graph has to be walked."""
        lessons, owners, leaves = self._alone.get(callee) or self._prepare(callee)
        if lessons != callee.lessons:
            return None
        try:
            return owners, list(map(_GRADIENT, leaves or map(call, map(_GETTER, owners))))
        except AttributeError:  # A leaf is gone.
            return None

    def _prepare(self, callee: Callee) -> _Alone:
        """To follow each weak reference costs as much as the test, and what an optimizer holds may be held with it."""
        lessons, known = self._known.get(frozenset((callee,))) or (None, {})
        leaves = list(map(call, map(_GETTER, known)))
        held = {id(leaf) for each in self._optimizers for group in each.param_groups for leaf in group["params"]}
        self._holders = [weakref.ref(each, lambda _: self._alone.clear()) for each in self._optimizers]
        alone = self._alone[callee] = (lessons, [*known], leaves if held.issuperset(map(id, leaves)) else [])
        return alone

    def newly_bad(self, bad: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """A layer that this backward did not reach may still hold a bad gradient from an earlier one."""
        keys = [(reference_to(gradient), version_of(gradient)) for _, gradient in bad]
        earlier, self._bad = self._bad, set(keys)
        return [each for each, key in zip(bad, keys, strict=True) if key not in earlier]

    def _of(self, backward: Backward, callees: frozenset[Callee], between: Sequence[Tensor]) -> list[Tensor]:
        lessons = sum(map(_LESSONS, callees))
        then, known = self._known.get(callees) or (None, {})
        if then != lessons:
            self._alone.clear()
            if len(self._known) >= _MOST_COMBINATIONS:
                self._known.clear()
            self._known[callees] = (lessons, known)
            known.update(dict.fromkeys(map(reference_to, backward.parameters)))
            for callee in callees:  # Those of a branch that is seldom taken, or inside a reentrant checkpoint.
                known.update(callee.parameters)
        leaves: list[Any] = list(map(call, map(_GETTER, known)))
        if NoneType in map(type, leaves):
            leaves = [leaf for leaf in leaves if leaf is not None]
            self._alone.clear()
            self._known[callees] = (lessons, dict.fromkeys(map(reference_to, leaves)))
        others = {key: leaf for leaf in between if (key := reference_to(leaf)) not in known}
        return [*leaves, *others.values()]


def _parameters_of(optimizer: Optimizer) -> list[TensorRef]:
    return references_to(list(chain.from_iterable(map(_PARAMETERS, optimizer.param_groups))))


def with_gradients(leaves: list[_Leaf], gradients: list[Any]) -> tuple[list[_Leaf], list[Tensor]]:
    if NoneType not in map(type, gradients):
        return leaves, gradients
    have_one = [each is not None for each in gradients]
    return list(compress(leaves, have_one)), list(compress(gradients, have_one))
