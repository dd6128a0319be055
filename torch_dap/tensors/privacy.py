"""Look at tensors unseen. The private names of torch that this takes are all here."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from autograd and from the modes, transforms, autocast and tracer that the program has on."""
    tracing_state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    # torch's own helper for this imports much of the compiler, which takes seconds.
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)
        torch._C._set_tracing_state(tracing_state)  # type: ignore[attr-defined]
