"""Look at tensors unseen."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .torch_internals import pop_modes, push_mode, without_torch_function


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from autograd and from the modes, transforms, autocast and tracer that the program has on."""
    tracing_state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    modes = pop_modes()
    try:
        with (
            without_torch_function(),
            torch._C._DisableFuncTorch(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        for mode in modes:
            push_mode(mode)
        torch._C._set_tracing_state(tracing_state)  # type: ignore[attr-defined]
