"""The norms of a backward's gradients, and what they say of whether an optimizer's step has to be watched."""

import math
from itertools import compress, repeat
from operator import gt, mul, not_

from torch import Tensor

from ...tensors.torch_internals import flattened, item_of, norms_of, pointer_of
from ..ops.bounded_updates import LARGEST_GRADIENT

_PLAIN, _WIDEST_ELEMENT = {Tensor}, 16
#: For a gradient of at most this size, the cost lies in making a result for it. So many of those are joined.
_SMALL, _MANY = 1024, 24
#: Their own norms are then taken in one backward of so many, and when their joint norm has doubled.
_SELDOM = 8


class Updates:
    """A step cannot be run again, since it overwrites its inputs. So a step that may go wrong is watched."""

    def __init__(self) -> None:
        self._zeros = 0
        self.is_doubtful = True
        self._total, self._turns_left = 0.0, 0
        #: Which of the gradients were small when each was last measured.
        self._are_small: list[bool] = []
        #: False once some optimizer has made it necessary to know each gradient's own norm.
        self.may_join = True

    def norms_on_host(self, gradients: list[Tensor]) -> list[float] | None:
        """The quick way. None where it does not apply.

        If many are small, and they are much as they were, there is only one norm for all together.
        """
        if set(map(type, gradients)) != _PLAIN:
            return None
        try:
            # Without memory a tensor's address is only its offset. To ask each storage would cost more than the norms.
            offsets = map(mul, map(Tensor.storage_offset, gradients), repeat(_WIDEST_ELEMENT))
            if not all(map(gt, map(pointer_of, gradients), offsets)):
                return None
            if len(gradients) >= _MANY and (joint := self._joint_norm(gradients)) is not None:
                return [joint]
            return list(map(item_of, norms_of(gradients)))
        except RuntimeError:  # Some are sparse, or of a dtype that has no norm. To ask each would cost as much again.
            return None

    def _joint_norm(self, gradients: list[Tensor]) -> float | None:
        self._turns_left -= 1
        if self._turns_left < 0 or len(gradients) != len(self._are_small) or not self.may_join:
            self._are_small = [size <= _SMALL for size in map(Tensor.numel, gradients)]
            self._turns_left = _SELDOM - 1
            return None
        if sum(self._are_small) < _MANY:
            return None
        large = compress(gradients, map(not_, self._are_small))
        parts = [flattened(list(compress(gradients, self._are_small))), *large]
        norm = math.hypot(*map(item_of, norms_of(parts)))
        return norm if norm <= 2 * self._total else None

    def note_norms(self, norms: list[float]) -> None:
        """A gradient that has newly vanished makes `0/0` in an update that is divided by its norm."""
        zeros, self._zeros = self._zeros, norms.count(0.0)
        self._total = math.hypot(*norms)
        self.is_doubtful = not self._total < LARGEST_GRADIENT or self._zeros > zeros
