"""The spellings of operations, and what becomes of the names that PyTorch decomposes."""

import re
from functools import lru_cache

from . import globs
from .aten_names import DISPATCHED
from .errors import suggestion

_QUALIFIER = re.compile(r"^(\w+::|(torch\.)?ops\.\w+\.|aten\.|(torch\.)?(nn\.)?(functional\.|tensor\.|f\.)?)")
_FAMILY = re.compile(r"^(linalg|special|fft)\.")

_PRODUCTS = ("mm", "bmm", "mv", "dot")
_BATCH_NORMS = ("batch_norm", "batch_norm_legit*", "batch_norm_with_update", "cudnn_batch_norm", "miopen_batch_norm")

KERNELS: dict[str, tuple[str, ...]] = {
    "softmax": ("safe_softmax",),
    "batch_norm": _BATCH_NORMS,
    "nll_loss": ("nll_loss_forward", "nll_loss2d_forward"),
    "logsigmoid": ("log_sigmoid_forward",),
    "max_pool2d": ("max_pool2d_with_indices",),
    "max_pool3d": ("max_pool3d_with_indices",),
    "to": ("to_copy",),
    "item": ("local_scalar_dense",),
    "clip": ("clamp",),
    "concat": ("cat",),
    "divide": ("div",),
    "multiply": ("mul",),
    "subtract": ("sub",),
}
"""Names that also run under another name, with the same meaning."""

PARTS: dict[str, tuple[str, ...]] = {
    "linear": ("addmm", "mm", "bmm"),
    "matmul": _PRODUCTS,
    "einsum": _PRODUCTS,
    "conv1d": ("convolution",),
    "conv2d": ("convolution",),
    "conv3d": ("convolution",),
    "conv_transpose1d": ("convolution",),
    "conv_transpose2d": ("convolution",),
    "conv_transpose3d": ("convolution",),
    "cross_entropy": ("log_softmax", *KERNELS["nll_loss"]),
    "cross_entropy_loss": ("log_softmax", *KERNELS["nll_loss"]),
    "scaled_dot_product_attention": ("scaled_dot_product_*", "safe_softmax"),
    "dropout": ("bernoulli",),
    "instance_norm": _BATCH_NORMS,
    "norm": ("linalg_vector_norm",),
    "interpolate": ("upsample_*",),
    "pad": ("constant_pad_nd", "reflection_pad?d", "replication_pad?d"),
    "reshape": ("view", "unsafe_view"),
    "flatten": ("view", "unsafe_view"),
    "contiguous": ("clone",),
    "square": ("pow",),
    "relu6": ("hardtanh",),
}
"""Names that PyTorch decomposes, and the parts that stand for them. Other calls run the same parts."""


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """`mm` for `aten.mm.default` or `aten::mm`, `add` for `add_`, `layer_norm` for `native_layer_norm`."""
    name = name.strip().lower()
    unqualified = _FAMILY.sub(r"\1_", _QUALIFIER.sub("", name))
    pieces = unqualified.split(".")
    # What is left is NAME, NAME.OVERLOAD, or LIBRARY.NAME.OVERLOAD.
    return pieces[1 if len(pieces) > 2 else 0].strip("_").removeprefix("native_")


@lru_cache(maxsize=4096)
def matches(op: str | None, name: str) -> bool:
    """Whether the running operation is the one that the user named, or a part of it. Both are canonical."""
    return any(globs.matches(op, pattern) for pattern in (name, *KERNELS.get(name, ()), *PARTS.get(name, ())))


def warning(name: str) -> str | None:
    """What the user should know about naming this operation, if anything."""
    if name == "detach":
        return "'detach' never matches: PyTorch adds and drops it as it pleases, so it is not counted as an operation"
    if name in PARTS:
        parts = ", ".join(PARTS[name])
        return f"PyTorch decomposes '{name}', so it matches its parts ({parts}), whichever call runs them"
    if name in KERNELS or name in DISPATCHED:
        return None
    if globs.is_glob(name):
        known = any(globs.matches(op, name) for op in DISPATCHED)
        return None if known else f"no ATen operation matches '{name}'"
    return (
        f"'{name}' may never match: PyTorch decomposes it into other operations, or has none of that name"
        + suggestion(name, sorted({*DISPATCHED, *KERNELS, *PARTS}))
    )
