"""Walking an autograd graph."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def node_of(tensor: object) -> Any:
    try:
        return tensor.grad_fn if isinstance(tensor, Tensor) else None
    except RuntimeError:  # A view that was made under `no_grad`, and whose base has since been written.
        return None


def inputs_of(node: Any) -> list[Any]:
    """None for each input that needs no gradient."""
    return [following for following, _ in node.next_functions]


def nodes_under(roots: Iterable[Any], enters: Callable[[Any], object] | None = None) -> Iterator[Any]:
    """Of tensors or nodes, the nearest first. One that it does not enter is left out, with all behind it."""
    pending = deque(each if hasattr(each, "next_functions") else node_of(each) for each in roots)
    seen = {None}
    while pending:
        node = pending.popleft()
        if node not in seen:
            seen.add(node)
            if enters is None or enters(node):
                yield node
                pending += inputs_of(node)
