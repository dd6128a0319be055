"""Tallies of floats in host memory, by NumPy."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...tensors.host import BLOCK, LONGEST_PRODUCT, QUIET, buffer, elements_of
from ..schema import FINGERPRINT_PERIOD as PERIOD
from .fingerprints import cosines, permuted_weights
from .tally import LARGEST, Tally, combined, of_zeros

_BITS = {4: (np.dtype("i4"), np.dtype("u4")), 8: (np.dtype("i8"), np.dtype("u8"))}
_WIDE, _BOOL = np.dtype("f8"), np.dtype("?")


def tally(elements: Any, offset: int = 0) -> Tally | None:
    """Of elements that begin at index `offset`. None unless all are finite and of a moderate size."""
    count = len(elements)
    if count <= BLOCK:
        return QUIET.copy().run(_of_few if count <= PERIOD else _of_block, elements, offset)
    return combined([tally(elements[start : start + BLOCK], offset + start) for start in range(0, count, BLOCK)])


def fingerprint(elements: Any) -> float:
    total = 0.0
    for start in range(0, len(elements), BLOCK):  # Not `sum`, which may round otherwise than a tally does.
        total += QUIET.copy().run(_weighed, elements[start : start + BLOCK], start)[1]
    return total


def tally_of_permuted(tensor: Tensor) -> Tally | None:
    """Of a dense tensor whose memory is in another order than its indices. None where torch must read it."""
    elements = elements_of(tensor, may_be_permuted=True)
    if elements is None or len(elements) <= PERIOD:
        return None
    weights = _permuted_weights(tensor.shape, tensor.stride(), elements.dtype)
    found = weights and tally(elements)
    return found and (*found[:-1], QUIET.copy().run(_weighed_as_matrix, elements, *weights))


def _of_few(elements: Any, offset: int) -> Tally | None:
    """The cost is in the calls, not in the passes, so the work is done in float64."""
    wide = elements.astype(_WIDE)
    low, high = wide.item(wide.argmin()), wide.item(wide.argmax())
    if not -LARGEST < low <= high < LARGEST:
        return None
    total, fingerprint = _weights(offset % PERIOD, len(wide), _WIDE).dot(wide).tolist()
    zeros, absmin = 0, low
    if low <= 0:
        sizes = abs(wide)
        absmin = sizes.item(sizes.argmin())
        if not absmin:
            sizes = sizes[sizes.nonzero()]
            zeros, absmin = len(wide) - len(sizes), sizes.item(sizes.argmin()) if len(sizes) else math.inf
    return low, high, absmin, zeros, total, float(wide.dot(wide)), fingerprint


def _of_block(block: Any, offset: int) -> Tally | None:
    """Floats are compared by their bits, which is faster.

    As signed integers they run from -0 down to -Inf, and then from +0 up. As unsigned ones the positive come first.
    """
    as_signed, as_unsigned = _BITS[block.itemsize]
    signed, unsigned = block.view(as_signed), block.view(as_unsigned)
    if not (signed.item(0) or signed.item(-1) or unsigned.item(unsigned.argmax())):
        return of_zeros(len(block))
    total, fingerprint = _weighed(block, offset)
    squares = _sum_of_squares(block)
    first, last = signed.argmin(), signed.argmax()
    absmin = low = block.item(first)
    high = block.item(last)
    if signed.item(first) < 0:
        first, last = unsigned.argmin(), unsigned.argmax()
        least, low = block.item(first), block.item(last)
        absmin, high = min(-absmin, abs(least)), max(high, least)
    if not (-LARGEST < low <= high < LARGEST and squares < math.inf):
        return None
    zeros, absmin = (0, absmin) if absmin else _near_zero(block, unsigned)
    return low, high, absmin, zeros, total, squares, fingerprint


def _near_zero(block: Any, unsigned: Any) -> tuple[int, float]:
    """How many elements are zero, and the smallest magnitude of the others."""
    zeros = int(np.count_nonzero(np.equal(block, 0, buffer(_BOOL, len(block)))))
    # Times -2, the bits lose their sign, zeros stay the least, and the smallest other magnitude becomes the greatest.
    turned = np.multiply(unsigned, (1 << 8 * block.itemsize) - 2, buffer(unsigned.dtype, len(block)))
    return zeros, abs(block.item(turned.argmax())) or math.inf


def _sum_of_squares(elements: Any) -> float:
    squares, length = 0.0, LONGEST_PRODUCT[elements.itemsize]
    for start in range(0, len(elements), length):
        row = elements[start : start + length]
        squares += float(row.dot(row))
    return squares


def _weighed(block: Any, offset: int) -> tuple[float, float]:
    """The sum and the fingerprint. The weights repeat, so one pass that folds the block serves both."""
    height, rest = divmod(len(block), PERIOD)
    dtype, start, total, fingerprint = block.dtype, offset % PERIOD, 0.0, 0.0
    if height:
        folded = _weights(0, height, dtype)[0].dot(block[: height * PERIOD].reshape(height, PERIOD))
        total, fingerprint = _weights(start, PERIOD, dtype).dot(folded).tolist()
    if rest:
        more = _weights(start, rest, dtype).dot(block[-rest:]).tolist()
        return total + more[0], fingerprint + more[1]
    return total, fingerprint


def _weighed_as_matrix(elements: Any, rows: Any, columns: Any) -> float:
    matrix = elements.reshape(rows.shape[1], columns.shape[1])
    height, fingerprint = BLOCK // columns.shape[1], 0.0
    for start in range(0, len(matrix), height):
        for part in (0, 1):
            fingerprint += float(
                rows[part, start : start + height].dot(matrix[start : start + height]).dot(columns[part])
            )
    return fingerprint


@functools.lru_cache(maxsize=64)
def _permuted_weights(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    weights = permuted_weights(shape, strides, torch.float64, torch.device("cpu"))
    return weights and tuple(np.array(each.tolist(), dtype).reshape(2, -1) for each in weights)


@functools.lru_cache(maxsize=64)
def _weights(start: int, count: int, dtype: Any) -> Any:
    """A row of ones for the sum, and one of cosines for the fingerprint."""
    return _all_weights()[:, start : start + count].astype(dtype)


@functools.cache
def _all_weights() -> Any:
    return np.array([[1.0] * 2 * PERIOD, cosines() * 2])
