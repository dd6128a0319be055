"""The norms of a backward's gradients, and what they say of whether an optimizer's step has to be watched."""

from collections.abc import Callable
from itertools import chain, compress, repeat
from math import hypot, isfinite
from operator import attrgetter, gt, itemgetter, mul
from typing import Any

from torch import Size, Tensor, cat

from ...tensors.references import TensorRef
from ...tensors.torch_internals import item_of, norms_of, pointer_of
from ..ops.bounded_updates import LARGEST_GRADIENT
from ..ops.history import RecentSteps
from .leaves import with_gradients

_PLAIN, _WIDEST_ELEMENT, _BEYOND_OFFSETS = {Tensor}, 16, 1 << 42
#: For a gradient of at most this size, the cost lies in making a result for it. So many of those are joined.
_SMALL, _MANY = 1024, 24
#: Their own norms are then taken in one backward of so many, and when their joint norm has doubled.
_SELDOM = 16
_SHAPE = attrgetter("shape")


class Updates:
    """A step cannot be run again, since it overwrites its inputs. So a step that may go wrong is watched."""

    def __init__(self, history: RecentSteps) -> None:
        self._history = history
        self._zeros = 0
        self.is_doubtful = True
        self._total, self._turns_left = 0.0, 0
        #: The shapes of the gradients when they were last grouped, what takes each group, and which are in none.
        self._shapes: list[Size] = []
        self._groups: list[Callable[[list[Tensor]], Any]] = []
        self._are_alone: list[bool] = []
        #: False once some optimizer has made it necessary to know each gradient's own norm.
        self.may_join = True

    def pass_on_host(self, step: int, loss: float | None, owners: list[TensorRef], gradients: list[Any]) -> bool:
        """The quick test, of one unscaled loss. Some gradients may be None. False leaves all to the thorough one."""
        if set(map(type, gradients)) != _PLAIN:
            owners, gradients = with_gradients(owners, gradients)
            if set(map(type, gradients)) != _PLAIN:
                return False
        try:
            if min(map(pointer_of, gradients)) < _BEYOND_OFFSETS and not _have_memory(gradients):
                return False
            joint = self._joint_norm(gradients) if len(gradients) >= _MANY else None
            norms = joint or list(map(item_of, norms_of(gradients)))
        except RuntimeError:  # Some are sparse, or of a dtype that has no norm. To ask each would cost as much again.
            return False
        if not isfinite(sum(norms, loss or 0.0)):
            return False
        if not joint:
            self.note_norms(norms)
        self._history.note(step, loss, () if joint else owners, norms)
        return True

    def _joint_norm(self, gradients: list[Tensor]) -> list[float] | None:
        """If many are small, and they are much as they were, there is only one norm for all together."""
        self._turns_left -= 1
        if self._turns_left < 0 or len(gradients) != len(self._shapes) or not self.may_join:
            self._turns_left = _SELDOM - 1
            self._group(gradients)
            return None
        if not self._groups:
            return None
        try:
            parts = [cat(group(gradients)) for group in self._groups]
        except RuntimeError:  # They are other gradients than those that were grouped.
            self._shapes = []
            return None
        norm = hypot(*map(item_of, norms_of([*parts, *compress(gradients, self._are_alone)])))
        return [norm] if norm <= 2 * self._total else None

    def _group(self, gradients: list[Tensor]) -> None:
        """Small ones whose rows are alike can be joined as they are, with no view made of each."""
        shapes = list(map(_SHAPE, gradients))
        if shapes == self._shapes:
            return
        alike: dict[object, list[int]] = {}
        for position, shape in enumerate(shapes):
            if shape and shape.numel() <= _SMALL:
                alike.setdefault(shape[1:], []).append(position)
        groups = [positions for positions in alike.values() if len(positions) > 2]
        joined = set(chain.from_iterable(groups))
        self._groups = [itemgetter(*positions) for positions in groups] if len(joined) >= _MANY else []
        self._are_alone = [position not in joined for position in range(len(shapes))]
        self._shapes = shapes

    def note_norms(self, norms: list[float]) -> None:
        """A gradient that has newly vanished makes `0/0` in an update that is divided by its norm."""
        zeros, self._zeros = self._zeros, norms.count(0.0)
        self._total = hypot(*norms)
        self.is_doubtful = not self._total < LARGEST_GRADIENT or self._zeros > zeros


def _have_memory(tensors: list[Tensor]) -> bool:
    """Without it a tensor's address is only its offset. To ask each storage would cost more than the norms."""
    offsets = map(mul, map(Tensor.storage_offset, tensors), repeat(_WIDEST_ELEMENT))
    return all(map(gt, map(pointer_of, tensors), offsets))
