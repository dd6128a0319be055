"""The checklist of tensors that break tools, each with the start of its true summary."""

import warnings
from math import inf, nan

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


class Hostile(torch.Tensor):
    """Allows its metadata to be read, and no operation."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("sum", "aminmax", "detach", "__repr__", "__getitem__", "tolist"):
            raise AssertionError(f"{func.__name__} ran the subclass's code")
        return super().__torch_function__(func, types, args, kwargs)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} ran the subclass's code")


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} ran the subclass's code")


def _fake():
    with FakeTensorMode():
        return torch.ones(2, 3)


def _freed():
    tensor = torch.ones(1000, 1000)
    tensor.untyped_storage().resize_(0)
    return tensor


def _stale_view():
    base = torch.ones(4, requires_grad=True) * 2
    view = base.unbind()[0]
    base.mul_(2)
    return view


def _inference():
    with torch.inference_mode():
        return torch.tensor([1.0, 3.0])


def _per_channel(rows):
    scales, offsets = torch.full((rows,), 0.5), torch.zeros(rows, dtype=torch.long)
    return torch.quantize_per_channel(torch.arange(4.0).repeat(rows, 1), scales, offsets, 0, torch.qint8)


def _jagged_with_gaps():
    padded = torch.tensor([[1.0, 2.0, nan], [3.0, nan, nan]])
    return torch.nested.narrow(padded, 1, 0, torch.tensor([2, 1]), layout=torch.jagged)


def _matrix():
    return torch.tensor([[0.0, nan], [4.0, 0.0]])


def _ragged():
    return [torch.ones(2, 3), torch.tensor([[2.0, nan, 2.0]])]


_MAKERS = {
    "empty": (lambda: torch.empty(0, 3), "f32[0,3] empty cpu"),
    "scalar": (lambda: torch.tensor(2.5), "f32[] 2.5 cpu"),
    "scalar_nan": (lambda: torch.tensor(nan), "f32[] NaN×1 cpu"),
    "meta": (lambda: torch.empty(2, 3, device="meta"), "f32[2,3] no values meta"),
    "fake": (_fake, "f32[2,3] no values FakeTensor cpu"),
    "lazy": (lambda: torch.nn.LazyLinear(3).weight, "f32[?] no values lazy"),
    "freed": (_freed, "f32[1000,1000] no values storage freed cpu"),
    "coo": (lambda: _matrix().to_sparse(), "f32[2,2] NaN×1 0…4 mean=1.333 std=2.309 sparse_coo"),
    "csr": (lambda: _matrix().to_sparse_csr(), "f32[2,2] NaN×1 0…4 mean=1.333 std=2.309 sparse_csr"),
    "bsc": (lambda: _matrix().to_sparse_bsc((1, 1)), "f32[2,2] NaN×1 0…4 mean=1.333 std=2.309 sparse_bsc"),
    "uncoalesced": (lambda: torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (10**12,)), "f32[1000000000000] 0…5 "),
    "no_entries": (lambda: torch.zeros(2, 2).to_sparse(), "f32[2,2] all 0 sparse_coo"),
    "nested": (lambda: torch.nested.nested_tensor(_ragged()), "f32[2,?,3] NaN×1 1…2 mean=1.25 "),
    "jagged": (lambda: torch.nested.nested_tensor(_ragged(), layout=torch.jagged), "f32[2,?,3] NaN×1 1…2 mean=1.25 "),
    "jagged_with_gaps": (_jagged_with_gaps, "f32[2,?] 1…3 mean=2 std=1 nested"),
    "quantised": (lambda: torch.quantize_per_tensor(torch.arange(3.0), 0.5, 1, torch.quint8), "quint8[3] 0…2 mean=1 "),
    "per_channel": (lambda: _per_channel(2), "qint8[2,4] 0…3 mean=1.5 "),
    "per_channel_large": (lambda: _per_channel(100_000), "qint8[100000,4] 0…3 mean=1.5 "),
    "complex": (lambda: torch.tensor([3 + 4j, 1j, complex(inf, nan)]), "c64[3] NaN×1 1…5 mean=3 std=2.828 (magn"),
    "conjugate": (lambda: torch.tensor([3 + 4j, 1j]).conj(), "c64[2] 1…5 mean=3 "),
    "complex_half": (lambda: torch.tensor([3 + 4j, 1j]).to(torch.complex32), "c32[2] 1…5 mean=3 "),
    "bool": (lambda: torch.tensor([True, False, True, True]), "bool[4] 0…1 mean=0.75 "),
    "int64_limits": (lambda: torch.tensor([-(2**63), 2**63 - 1]), "i64[2] -9223372036854775808…9223372036854775807 "),
    "uint16": (lambda: torch.tensor([1, 65535], dtype=torch.uint16), "u16[2] 1…65535 mean=32768 "),
    "bits": (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8), "bits8[2] no values cpu"),
    "float8": (lambda: torch.tensor([1.0, 448.0, nan]).to(torch.float8_e4m3fn), "f8_e4m3fn[3] NaN×1 1…448 "),
    "half_at_limit": (
        lambda: torch.tensor([65504.0, 60000.0]).half().repeat(20_000),
        "f16[40000] 60000…65504 mean=62752 std=2752 ",
    ),
    "float_at_limit": (lambda: torch.tensor([3e38, 1e38]).repeat(20_000), "f32[40000] 1e38…3e38 mean=2e38 std=1e38 "),
    "strided": (lambda: torch.arange(24.0).view(4, 6).t()[::2], "f32[3,4] 0…22 mean=11 "),
    "broadcast": (
        lambda: torch.tensor([1.0, 3.0, nan, -inf]).expand(250_000, 10**6, 4),
        "f32[250000,1000000,4] NaN×250000000000 -Inf×250000000000 1…3 mean=2 std=1 ",
    ),
    "mkldnn": (lambda: torch.tensor([1.0, 3.0]).to_mkldnn(), "f32[2] 1…3 mean=2 std=1.414 mkldnn"),
    "subclass": (lambda: torch.tensor([1.0, 3.0]).as_subclass(Hostile), "f32[2] 1…3 mean=2 std=1.414 Hostile"),
    "wrapper": (lambda: Wrapper(torch.tensor([1.0, nan])), "f32[2] NaN×1 others 1 Wrapper"),
    "intercepting": (lambda: torch.Tensor._make_subclass(Intercepting, torch.ones(2)), "f32[2] all 1 Intercepting"),
    "parameter": (lambda: torch.nn.Parameter(torch.zeros(2)), "f32[2] all 0 cpu requires_grad"),
    "non_leaf": (lambda: torch.ones(2, requires_grad=True) * 2, "f32[2] all 2 cpu grad_fn=MulBackward0"),
    "stale_view": (_stale_view, "f32[] 4 cpu grad_fn=invalid"),
    "inference": (_inference, "f32[2] 1…3 mean=2 "),
}
SUMMARIES = {name: summary for name, (_, summary) in _MAKERS.items()}


def make(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Many of these kinds announce that they are prototypes.
        return _MAKERS[name][0]()
