"""Statistics and locations against NumPy in float64."""

import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_dap.tensors import chunks, statistics
from torch_dap.tensors.locations import indices_of
from torch_dap.tensors.statistics import Statistics

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2, torch.float8_e4m3fn]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint16]
seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([*FLOATS, *FLOATS, torch.complex64, *INTEGERS]))
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 5, 8, 8]), max_size=4))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    if dtype in INTEGERS:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        values = np.array(random.integers(low, high, shape, endpoint=True) * (random.random(shape) < 0.8))
    else:
        limits = torch.finfo(dtype)
        scale = draw(st.sampled_from([1.0, limits.max / 2, limits.tiny * 8, limits.tiny / 2]))
        centre, width = draw(st.sampled_from([(0, 1), (1, 0.5), (1, 1e-4), (-1, 0)]))
        values = np.array((centre + width * random.uniform(-1, 1, shape)) * scale)
        if dtype.is_complex:
            values = np.array(values + 1j * random.uniform(-1, 1, shape) * scale)
        for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0.0]), max_size=3)):
            values[random.random(shape) < draw(st.sampled_from([0.05, 0.5, 1.0]))] = special
    tensor = torch.from_numpy(values).to(dtype)
    if shape and draw(st.booleans()):
        tensor = tensor[..., draw(st.integers(0, 1)) :: 2]
    if draw(st.booleans()):
        tensor = tensor.expand(3, *tensor.shape)
    return tensor.permute(draw(st.permutations(range(tensor.ndim))))


@contextmanager
def treated_as_large(is_large):
    """Send small tensors down the paths that large ones take."""
    with (
        mock.patch.object(chunks, "_CPU_PIECE", 28 if is_large else chunks._CPU_PIECE),
        mock.patch.object(statistics, "_SMALL", 4 if is_large else statistics._SMALL),
    ):
        yield


def as_float64(tensor):
    if not tensor.is_complex():
        return tensor.double().numpy()
    values = tensor.to(torch.complex128).numpy()
    return np.where(np.isnan(values), math.nan, np.abs(values))


def reference(values):
    numbers, finite = values[~np.isnan(values)], values[np.isfinite(values)]
    sizes = np.abs(numbers)
    # Scaled by a power of two, since float64 itself would overflow on the largest of these.
    exponent = math.frexp(np.abs(finite).max())[1] if finite.size else 0
    scaled = np.ldexp(finite, -exponent)
    with np.errstate(over="ignore"):
        return {
            "nan_count": np.isnan(values).sum(),
            "posinf_count": np.isposinf(values).sum(),
            "neginf_count": np.isneginf(values).sum(),
            "inf_count": np.isinf(values).sum(),
            "nan": np.isnan(values).any(),
            "inf": np.isinf(values).any(),
            "nonfinite": finite.size < values.size,
            "zeros": (values == 0).mean() if values.size else math.nan,
            "min": numbers.min() if numbers.size else math.nan,
            "max": numbers.max() if numbers.size else math.nan,
            "absmax": sizes.max() if numbers.size else math.nan,
            "absmin": sizes[sizes > 0].min() if sizes.any() else math.nan,
            "mean": np.ldexp(scaled.mean(), exponent) if finite.size else math.nan,
            "std": np.ldexp(scaled.std(ddof=1), exponent) if finite.size > 1 else math.nan,
            "rms": np.ldexp(np.sqrt((scaled**2).mean()), exponent) if finite.size else math.nan,
            "norm": np.ldexp(np.linalg.norm(scaled), exponent) if finite.size else math.nan,
        }


def assert_agrees(tensor, values, names=None):
    expected = reference(values)
    measured = Statistics(tensor)
    for name in names or expected:
        rounding = {"mean": 1e-6, "std": 1e-14}.get(name, 0) * np.nan_to_num(expected["rms"])
        relative = 1e-5 if name in ("mean", "std", "rms", "norm") else 1e-15
        wanted = pytest.approx(float(expected[name]), rel=relative, abs=rounding, nan_ok=True)
        assert float(getattr(measured, name)) == wanted, name


@seeded
@given(tensors(), st.booleans(), st.permutations(list(reference(np.zeros(1)))))
def test_statistics_agree_with_numpy_in_whatever_order_they_are_asked(tensor, is_large, names):
    with treated_as_large(is_large):
        assert_agrees(tensor, as_float64(tensor), names)


@settings(seeded, max_examples=100)
@given(tensors().filter(lambda tensor: tensor.dtype in (torch.float32, torch.float64) and tensor.ndim), st.booleans())
def test_a_sparse_tensor_has_the_statistics_and_locations_of_its_dense_form(tensor, is_large):
    with treated_as_large(is_large):
        assert_agrees(tensor.to_sparse(), as_float64(tensor))
        assert indices_of(tensor.to_sparse(), "nonfinite", 1, 5) == indices_of(tensor, "nonfinite", 1, 5)


@settings(seeded, max_examples=150)
@given(tensors(), st.booleans(), st.sampled_from([(0, 0), (-1, 1), (0.5, 1e5), (2**-40, math.inf), (1, -1)]))
def test_within_is_the_fraction_between_inclusive_bounds(tensor, is_large, bounds):
    values = as_float64(tensor)
    expected = ((values >= bounds[0]) & (values <= bounds[1])).mean() if values.size else math.nan
    with treated_as_large(is_large):
        assert Statistics(tensor).within(*bounds) == pytest.approx(expected, nan_ok=True)


@settings(seeded, max_examples=250)
@given(tensors(), st.booleans(), st.integers(0, 40), st.integers(0, 40))
def test_locations_are_pages_of_argwhere(tensor, is_large, start, count):
    values = as_float64(tensor)
    masks = {"nan": np.isnan(values), "-inf": np.isneginf(values), "nonfinite": ~np.isfinite(values)}
    with treated_as_large(is_large):
        for kind, mask in masks.items():
            expected = [tuple(index) for index in np.argwhere(mask).tolist()]
            assert indices_of(tensor, kind, start, count) == expected[start : start + count]
            assert indices_of(tensor, kind, 0, count) == expected[:count]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("centre", [0.0, 1e4])
def test_millions_of_elements_lose_no_accuracy(dtype, centre):
    tensor = (torch.randn(1500, 1000, generator=torch.Generator().manual_seed(0)) + centre).to(dtype)
    assert_agrees(tensor, as_float64(tensor))
    tensor[1499, 998] = math.nan
    tensor[3, :] = -math.inf
    assert_agrees(tensor.t(), as_float64(tensor))


def test_what_was_clamped_to_a_bound_is_within_it():
    assert Statistics(torch.tensor([-5.0, 5.0]).clamp(-0.1, 0.1)).within(-0.1, 0.1) == 1


def test_the_last_page_of_a_trillion_locations_is_found_by_counting():
    tensor = torch.tensor([1.0, math.nan]).expand(10**6, 10**6, 2)
    assert indices_of(tensor, "nan", 10**12 - 1) == [(10**6 - 1, 10**6 - 1, 1)]


def test_an_unknown_kind_of_location_is_refused():
    with pytest.raises(ValueError, match="not 'NaN'"):
        indices_of(torch.ones(1), "NaN")


class Operations(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reductions = []
        self.largest_temporary = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(args[0], torch.Tensor) and args[0].numel() > 1 and not func.is_view:
            self.reductions.append(func.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest_temporary = max(self.largest_temporary, result.nbytes)
        return result

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def test_one_reduction_answers_every_question_about_the_range_of_a_finite_tensor():
    measured = Statistics(torch.arange(-3.0, 3.0))
    with Operations() as seen:
        answers = (
            measured.absmax,
            measured.min,
            measured.max,
            measured.nonfinite,
            measured.nan_count,
            measured.inf_count,
        )
    assert answers == (3, -3, 2, False, 0, 0)
    assert seen.reductions == ["aminmax"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2, torch.complex64, torch.int32])
def test_temporaries_do_not_grow_with_the_tensor(dtype):
    tensor = torch.arange(3000.0).repeat(1000, 1).index_fill_(1, torch.tensor([8]), math.nan).to(dtype)[:, ::2]
    with Operations() as seen:
        measured = Statistics(tensor)
        for name in reference(np.zeros(1)):
            getattr(measured, name)
        indices_of(tensor, "nan", 900)
    assert 0 < seen.largest_temporary <= 2 << 20
