"""The tables of operation names, against what the installed torch dispatches."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.conditions.aten_names import dispatched_names
from torch_dap.conditions import aten_names, ops

X1, X2, X3, X4, X5 = (torch.ones((2,) * ndim) for ndim in range(1, 6))
LABELS = torch.zeros(2, dtype=torch.long)

CALLS = {
    "softmax": lambda: F.softmax(X2, -1),
    "log_softmax": lambda: F.log_softmax(X2, -1),
    "layer_norm": lambda: F.layer_norm(X2, (2,)),
    "group_norm": lambda: F.group_norm(X3, 1),
    "batch_norm": lambda: F.batch_norm(X2, None, None, training=True),
    "nll_loss": lambda: F.nll_loss(X2, LABELS),
    "logsigmoid": lambda: F.logsigmoid(X1),
    "max_pool2d": lambda: F.max_pool2d(X4, 2),
    "max_pool3d": lambda: F.max_pool3d(X5, 2),
    "to": lambda: X1.to(torch.half),
    "item": lambda: LABELS[0].item(),
    "clip": lambda: X1.clip(0, 1),
    "concat": lambda: torch.concat([X1, X1]),
    "divide": lambda: X1.divide(X1),
    "multiply": lambda: X1.multiply(X1),
    "subtract": lambda: X1.subtract(X1),
    "linear": lambda: F.linear(X2, X2, X1),
    "matmul": lambda: X3 @ X3,
    "einsum": lambda: torch.einsum("ij,jk", X2, X2),
    "conv1d": lambda: F.conv1d(X3, X3),
    "conv2d": lambda: F.conv2d(X4, X4),
    "conv3d": lambda: F.conv3d(X5, X5),
    "conv_transpose1d": lambda: F.conv_transpose1d(X3, X3),
    "conv_transpose2d": lambda: F.conv_transpose2d(X4, X4),
    "conv_transpose3d": lambda: F.conv_transpose3d(X5, X5),
    "cross_entropy": lambda: F.cross_entropy(X2, LABELS),
    "cross_entropy_loss": lambda: F.cross_entropy(X2, X2),
    "scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(X4, X4, X4),
    "dropout": lambda: F.dropout(X2),
    "instance_norm": lambda: F.instance_norm(X3),
    "norm": lambda: X2.norm(),
    "interpolate": lambda: F.interpolate(X4, scale_factor=2),
    "pad": lambda: F.pad(X2, (1, 1)),
    "reshape": lambda: X2.reshape(4),
    "flatten": lambda: X2.T.flatten(),
    "contiguous": lambda: X2.T.contiguous(),
    "square": lambda: X1.square(),
    "relu6": lambda: F.relu6(X1),
}


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(ops.canonical(str(func)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", sorted({*CALLS, *ops.KERNELS, *ops.PARTS}))
def test_a_name_matches_what_its_call_dispatches(name):
    with Names() as names:
        CALLS[name]()
    assert any(ops.matches(op, name) for op in names.seen), names.seen
    assert not ops.matches("exp", name)
    assert (ops.warning(name) is not None) == (name in ops.PARTS)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("aten.mm.default", "mm"),
        ("aten::add_.Tensor", "add"),
        ("torch.ops.aten._softmax.default", "softmax"),
        ("native_layer_norm", "layer_norm"),
        ("aten._native_batch_norm_legit.no_stats", "batch_norm_legit"),
        ("aten.__and__.Tensor", "and"),
        ("c10d.allreduce_.default", "allreduce"),
        ("mylib::fused", "fused"),
        ("torch.nn.functional.gelu", "gelu"),
        ("F.ReLU", "relu"),
        ("torch.linalg.vector_norm", "linalg_vector_norm"),
    ],
)
def test_spellings_come_to_one_name(spelling, name):
    assert ops.canonical(spelling) == name


def test_the_list_of_names_is_that_of_torch():
    different = aten_names.DISPATCHED ^ dispatched_names()
    written_from_this_torch = f"torch {'.'.join(torch.__version__.split('.')[:2])}." in aten_names.__doc__
    assert len(different) <= (0 if written_from_this_torch else len(aten_names.DISPATCHED) // 20), different
