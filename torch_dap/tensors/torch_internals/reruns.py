"""What it takes to run a call again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .names import REWIND, private

LOSS: type = private("nn.modules.loss._Loss", REWIND)
NORM: type = private("nn.modules.batchnorm._NormBase", REWIND)
in_transform: Callable[[], bool] = private("_C._are_functorch_transforms_active", REWIND)
private("autograd._is_checkpoint_valid", REWIND)
#: It makes the gradient with which a backward begins.
MAKE_GRADS = (torch.autograd, "_make_grads")
private("autograd._make_grads", REWIND)
DDP_CALLS_MODULE = "_run_ddp_forward"
private(f"nn.parallel.DistributedDataParallel.{DDP_CALLS_MODULE}", REWIND)
#: After these a device has no room for a rerun, or can run nothing at all.
DEVICE_ERRORS = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))


_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
#: Given True, it returns the hooks that are on. Older versions cannot tell, and there it returns True.
saved_tensors_hooks: Callable[[bool], object] = _top_hooks or bool


def has_saved_tensors_hooks() -> bool:
    """False where torch cannot tell."""
    return _top_hooks is not None and _top_hooks(True) is not None


@contextmanager
def backward_may_nest() -> Iterator[None]:
    """Reentrant checkpointing refuses to run in a backward that leaves `.grad` alone."""
    original = torch.autograd._is_checkpoint_valid
    torch.autograd._is_checkpoint_valid = lambda: True
    try:
        yield
    finally:
        torch.autograd._is_checkpoint_valid = original
