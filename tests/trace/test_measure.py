import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_dap.tensors.statistics import Statistics
from torch_dap.trace.recording.derivations import derived
from torch_dap.trace.recording.measure import measure
from torch_dap.trace.schema import Measures


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def defined_fingerprint(tensor):
    """The sum as docs/trace-format.md gives it."""
    flat = tensor.double().reshape(-1).nan_to_num(3.0, 5.0, -7.0)
    turns = torch.arange(len(flat)) * 1563 % 4093
    return float((flat * torch.cos(2 * math.pi * turns.double() / 4093)).sum())


TENSORS = {
    "small": lambda: noise(5, 7),
    "middling": lambda: noise(50, 70).t().round(),
    "several chunks": lambda: noise(1200, 1001),
    "transposed": lambda: noise(300, 70).t(),
    "channels last": lambda: noise(4, 8, 9, 9).contiguous(memory_format=torch.channels_last),
    "long and transposed": lambda: noise(2, 400_000).t(),
    "with gaps": lambda: noise(900, 1400)[:, ::2],
    "one long row with gaps": lambda: noise(1, 1_200_000)[:, ::2],
    "broadcast": lambda: noise(5, 1).expand(5, 40),
    "half zeros": lambda: noise(700, 1000).relu(),
    "negative with zeros": lambda: -noise(50).relu(),
    "mixed with zeros": lambda: noise(50).round(),
    "zeros": lambda: torch.zeros(9),
    "constant": lambda: torch.full((1000,), 0.1),
    "far from zero": lambda: noise(100_000) * 1e-3 + 100,
    "tiny": lambda: noise(100) * 1e-30,
    "tiny and far from zero": lambda: noise(100) * 1e-19 + 1e-14,
    "huge": lambda: noise(100) * 1e37,
    "spoiled": lambda: torch.tensor([1.0, math.nan, math.inf, -math.inf, 0.0, -2.0]),
    "only NaN": lambda: torch.full((3,), math.nan),
    "scalar": lambda: torch.tensor(-2.5),
    "scalar zero": lambda: torch.tensor(0.0),
    "scalar NaN": lambda: torch.tensor(math.nan),
    "one element with a stride": lambda: noise(4, 4).double()[:1, 0],
    "empty": lambda: torch.empty(0, 3),
    "half": lambda: (noise(3000) * 1000).half(),
    "bfloat16": lambda: noise(30, 20).bfloat16().t(),
    "double": lambda: noise(300).double(),
    "integers": lambda: (noise(300) * 1e9).long(),
    "many integers": lambda: (noise(9000) * 1e9).long(),
    "many booleans": lambda: noise(9000) > 0,
    "many tiny": lambda: noise(9000) * 1e-30,
    "many huge": lambda: noise(9000) * 1e37,
    "many halves": lambda: noise(90, 100).half().t(),
    "many zeros": lambda: torch.zeros(9000),
    "many and constant": lambda: torch.full((9000,), 0.1),
    "many, tiny and far from zero": lambda: noise(9000) * 1e-19 + 1e-14,
    "zeros of both signs": lambda: noise(9000).round(),
    "negative zeros beside positives": lambda: noise(9000).relu().where(noise(9000) > 0, -0.0),
    "a block of zeros first": lambda: torch.cat([torch.zeros(200_000), noise(9000)]),
    "a NaN in the last block": lambda: torch.cat([noise(200_000), torch.tensor([math.nan])]),
    "lazily negated": lambda: torch.complex(noise(9000), noise(9000) + 1).conj().imag,
    "a slice": lambda: noise(20_000)[777:15_000],
    "booleans": lambda: noise(300) > 0,
    "parameter": lambda: torch.nn.Parameter(noise(4, 4)),
}


@pytest.mark.parametrize("name", TENSORS)
def test_measures_are_the_statistics_that_a_live_condition_reads(name):
    tensor = TENSORS[name]()
    measures, live = measure(tensor), Statistics(tensor)
    for word in Measures._fields[:-1]:
        margin = 1e-6 * live.rms if word == "mean" and live.rms > 0 else 0
        assert getattr(measures, word) == pytest.approx(getattr(live, word), rel=2e-5, abs=margin, nan_ok=True), word
    margin = 3e-6 * live.norm if live.norm > 0 else 1e-6
    assert measures.fingerprint == pytest.approx(defined_fingerprint(tensor.detach()), abs=margin)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(4).to_sparse(),
        lambda: torch.tensor([3 + 4j, 1j]).conj(),
        lambda: noise(8).to(torch.float8_e4m3fn),
        lambda: torch.nested.nested_tensor([noise(2), noise(3)], layout=torch.jagged),
        lambda: noise(3, 1).expand(3, 10**12),
    ],
)
def test_awkward_tensors_are_measured_too(make):
    measures, live = measure(make()), Statistics(make())
    assert (measures.max, measures.mean, measures.zeros) == pytest.approx((live.max, live.mean, live.zeros))


def test_a_tensor_with_no_values_or_too_many_has_no_measures():
    assert measure(torch.zeros(2_000_000).unfold(0, 1_000_000, 1)) is None
    assert measure(torch.empty(3, device="meta")) is None


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 13), min_size=2, max_size=4), st.randoms())
def test_the_fingerprint_depends_on_the_order_of_indices_and_not_of_memory(shape, random):
    base = noise(*shape)
    view = base.permute(random.sample(range(len(shape)), len(shape)))
    expected = measure(view.contiguous())
    for measures in (measure(view), derived(measure(base), view, is_reordered=True, is_view=True)):
        assert measures.fingerprint == pytest.approx(expected.fingerprint, abs=1e-5 * expected.norm)


def test_a_large_transposed_view_has_no_fingerprint_until_it_is_copied():
    base = noise(300, 300)
    of_view = derived(measure(base), base.t(), is_reordered=True, is_view=True)
    of_copy = derived(of_view, base.t().contiguous(), is_reordered=False, is_view=False)
    assert math.isnan(of_view.fingerprint)
    assert of_copy.fingerprint == pytest.approx(defined_fingerprint(base.t()), abs=1e-3)


def test_the_fingerprint_notices_two_swapped_values_in_a_million():
    tensor = noise(1_000_000)
    before = measure(tensor)
    tensor[[10, 777_777]] = tensor[[777_777, 10]]
    after = measure(tensor)
    assert (after.min, after.max) == (before.min, before.max)
    assert abs(after.fingerprint - before.fingerprint) > 1e-4 * before.norm


def test_the_fingerprint_of_a_small_tensor_notices_one_changed_bit():
    tensor = noise(4000)
    before = measure(tensor)
    tensor[5] = tensor[5].nextafter(torch.tensor(math.inf))
    assert measure(tensor).fingerprint != before.fingerprint


def test_measuring_changes_neither_the_tensor_nor_the_random_state():
    tensor = noise(90_000).relu() + 1e3
    copy, state = tensor.clone(), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        inside = measure(tensor.view(300, 300).t())
    assert inside == measure(tensor.view(300, 300).t())
    assert torch.equal(tensor, copy)
    assert torch.equal(state, torch.get_rng_state())
