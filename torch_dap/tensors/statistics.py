"""Statistics of one tensor, each computed on first use, on the tensor's device, with small temporaries."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .caching import once
from .chunks import in_memory_order, pieces, widest_float, without_repeats
from .values import SPARSE_LAYOUTS, stored, widened

# Up to this many elements, sums are taken in float64; beyond it the conversion would cost more than the sum.
_SMALL = 1 << 14
# Sums of squares in this range neither overflowed nor lost their terms to underflow, even in float32.
_SAFE_SQUARES = (1e-20, math.inf)


class Statistics:
    """A statistic with no elements to describe is NaN, so that every comparison with it is false.

    A complex tensor is described by its magnitudes, a sparse one with its implicit zeros, a DTensor by its local shard.
    """

    def __init__(self, tensor: Tensor) -> None:
        values = stored(tensor)
        self.has_values = values is not None
        self.count = 0 if values is None else values.numel()
        self._repeats = 1
        self._implicit_zeros = 0
        if values is not None and self.count > _SMALL:
            values = in_memory_order(without_repeats(values))
            self._repeats = self.count // values.numel()
        self._values = values if self.count else None
        #: How many elements one pass reads.
        self.cost = self.count // self._repeats
        if values is not None and tensor.layout in SPARSE_LAYOUTS:
            self._implicit_zeros = tensor.numel() - self.count
            self.count = tensor.numel()
        self._is_float = values is not None and (values.is_floating_point() or values.is_complex())

    @property
    def nan(self) -> bool:
        return self._is_float and self._values is not None and math.isnan(self._bounds[0])

    @property
    def inf(self) -> bool:
        return self._is_float and math.isinf(self.absmax)

    @property
    def nonfinite(self) -> bool:
        return self.nan or self.inf

    @once
    def nan_count(self) -> int:
        return self._count(torch.isnan, self._spoiled_chunks()) if self.nan else 0

    @once
    def posinf_count(self) -> int:
        return self._count(torch.isposinf, self._spoiled_chunks()) if self.inf and self.max == math.inf else 0

    @once
    def neginf_count(self) -> int:
        return self._count(torch.isneginf, self._spoiled_chunks()) if self.inf and self.min == -math.inf else 0

    @property
    def inf_count(self) -> int:
        return self.posinf_count + self.neginf_count

    @property
    def finite_count(self) -> int:
        return self.count - self.nan_count - self.inf_count

    @once
    def zero_count(self) -> int:
        return self.count - self._count(lambda chunk: chunk, self._chunks())

    @property
    def zeros(self) -> float:
        return self.zero_count / self.count if self.count else math.nan

    def within(self, lo: float, hi: float) -> float:
        """The fraction of elements from `lo` to `hi`, both included."""

        def inside(chunk: Tensor) -> Tensor:
            # As in torch, float32 elements meet bounds rounded to float32: what was clamped to 0.1 is within 0.1.
            exact = chunk if chunk.dtype is torch.float32 else chunk.to(widest_float(chunk))
            return (exact >= float(lo)) & (exact <= float(hi))

        found = self._count(inside, self._chunks()) + (self._implicit_zeros if lo <= 0 <= hi else 0)
        return found / self.count if self.count else math.nan

    @property
    def min(self) -> float:
        return self._range[0]

    @property
    def max(self) -> float:
        return self._range[1]

    @property
    def absmax(self) -> float:
        return max(abs(self.min), abs(self.max))

    @once
    def absmin(self) -> float:
        smallest = math.inf
        for chunk in self._chunks():
            sizes = (chunk if chunk.is_floating_point() else chunk.to(widest_float(chunk))).abs()
            smallest = min(smallest, torch.where(sizes > 0, sizes, math.inf).amin().item())
        return smallest if smallest < math.inf or self.inf else math.nan

    @once
    def finite_range(self) -> tuple[float, float]:
        if not self.inf:
            return self._range
        low, high = self._range_without(lambda chunk, fill: chunk.nan_to_num(fill, fill, fill))
        return (low, high) if low <= high else (math.nan, math.nan)

    @once
    def mean(self) -> float:
        total = self._sum(lambda chunk: chunk, skip_nonfinite=False)
        if math.isfinite(total):
            return total / self.count if self.count else math.nan
        if not self.finite_count:
            return math.nan
        return self._sum(lambda chunk: chunk / self._scale) / self.finite_count * self._scale

    @property
    def norm(self) -> float:
        squares, scale, count = self._squares
        return math.sqrt(squares) * scale if count else math.nan

    @property
    def rms(self) -> float:
        squares, scale, count = self._squares
        return math.sqrt(squares / count) * scale if count else math.nan

    @once
    def std(self) -> float:
        """With Bessel's correction, as `Tensor.std` has."""
        squares, scale, count = self._squares
        if count < 2:
            return math.nan
        spread = squares - count * (self.mean / scale) ** 2
        if spread < squares / 2:  # The subtraction cancelled digits.
            scale = self._scale
            spread = self._spread(count)
        return math.sqrt(max(spread, 0.0) / (count - 1)) * scale

    def sample(self, size: int) -> Tensor:
        """`size` of the stored elements, or all if there are no more, on the host; the same ones each time."""
        generator = torch.Generator()
        # One buffer: small tensors kept between the chunks' temporaries would stop the allocator from reusing those.
        picked = torch.empty(min(size, self.cost), dtype=torch.float64, device="cpu")
        seen, start = 0, 0
        for chunk in self._chunks():
            seen += chunk.numel()
            stop = len(picked) * seen // self.cost
            if self.cost > size:
                positions = torch.randint(chunk.numel(), (stop - start,), generator=generator, device="cpu")
                chunk = chunk.take(positions.to(chunk.device))
            picked[start:stop] = chunk.reshape(-1).cpu()
            start = stop
        return picked

    @once
    def _bounds(self) -> tuple[float, float]:
        """The least and greatest element; both NaN if any element is."""
        low, high = (0, 0) if self._implicit_zeros else (math.inf, -math.inf)
        for chunk in self._chunks():
            least, greatest = (bound.item() for bound in torch.aminmax(chunk))
            if math.isnan(least) or math.isnan(greatest):
                return math.nan, math.nan
            low, high = min(low, least), max(high, greatest)
        return low + 0, high + 0  # Adding turns booleans into numbers.

    @once
    def _range(self) -> tuple[float, float]:
        low, high = self._bounds
        if math.isnan(low):
            low, high = self._range_without(lambda chunk, fill: chunk.nan_to_num(fill, math.inf, -math.inf))
        return (low, high) if low <= high else (math.nan, math.nan)

    def _range_without(self, replace: Callable[[Tensor, float], Tensor]) -> tuple[float, float]:
        """The range once `replace` has overwritten the unwanted elements with a value that cannot win."""
        low, high = (0.0, 0.0) if self._implicit_zeros else (math.inf, -math.inf)
        for chunk in self._chunks():
            low = min(low, replace(chunk, math.inf).amin().item())
            high = max(high, replace(chunk, -math.inf).amax().item())
        return low, high

    @once
    def _scale(self) -> float:
        """A power of two near the largest finite magnitude. Dividing by it is exact and keeps squares in range."""
        largest = max(map(abs, self.finite_range))
        if not largest > 0 or self._values is None:
            return 1.0
        # Its reciprocal must exist too, since some devices divide by multiplying.
        limit = 1022 if self._values.dtype in (torch.float64, torch.complex128) else 126
        return math.ldexp(1.0, min(max(math.frexp(largest)[1], -limit), limit))

    @once
    def _squares(self) -> tuple[float, float, int]:
        """The sum of (element / scale) squared over finite elements, that scale, and their count."""
        squares = self._sum(torch.square, skip_nonfinite=False)
        if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]:
            return squares, 1.0, self.count
        return self._sum(lambda chunk: (chunk / self._scale).square_()), self._scale, self.finite_count

    def _spread(self, count: int) -> float:
        """The sum of squared distances from the mean, in units of the scale squared."""
        low, high = self.finite_range
        if low == high:
            return 0.0
        centre = self.mean / self._scale
        drift, squares = 0.0, 0.0
        for chunk in self._summable_chunks():
            distances = (chunk / self._scale).sub_(centre).nan_to_num_(0.0, 0.0, 0.0)
            drift += distances.sum().item() * self._repeats
            squares += distances.square_().sum().item() * self._repeats
        drift -= self._implicit_zeros * centre
        squares += self._implicit_zeros * centre**2
        return squares - drift**2 / count  # The drift is what rounding left in the mean.

    def _sum(self, term: Callable[[Tensor], Tensor], skip_nonfinite: bool = True) -> float:
        clean = skip_nonfinite and self.nonfinite
        chunks = (chunk.nan_to_num(0.0, 0.0, 0.0) if clean else chunk for chunk in self._summable_chunks())
        return sum(float(term(chunk).sum()) for chunk in chunks) * self._repeats

    def _count(self, test: Callable[[Tensor], Tensor], chunks: Iterator[Tensor]) -> int:
        return sum(int(torch.count_nonzero(test(chunk))) for chunk in chunks) * self._repeats

    def _chunks(self) -> Iterator[Tensor]:
        if self._values is None:
            return
        for piece in pieces(self._values):
            chunk = widened(piece)
            yield magnitudes(chunk) if chunk.is_complex() else chunk

    def _spoiled_chunks(self) -> Iterator[Tensor]:
        """The chunks that may hold a non-finite value. A sum is several times cheaper than a test of each element."""
        return (chunk for chunk in self._chunks() if self.cost <= _SMALL or not math.isfinite(chunk.sum()))

    def _summable_chunks(self) -> Iterator[Tensor]:
        for chunk in self._chunks():
            is_narrow = chunk.is_floating_point() and chunk.element_size() <= 4
            yield chunk.to(torch.float32 if is_narrow and self.cost > _SMALL else widest_float(chunk))


def magnitudes(values: Tensor) -> Tensor:
    """Of complex values: NaN where either part is, and infinite only where a part is."""
    sizes = values.to(widest_float(values).to_complex()).abs()
    sizes = torch.where(values.isinf(), sizes, sizes.clamp(max=torch.finfo(sizes.dtype).max))
    return sizes.masked_fill_(values.isnan(), math.nan)
