"""The autograd graph of a backward pass."""

from collections.abc import Iterator
from typing import Any

from .....tensors.graphs import inputs_of, node_of, nodes_under
from .....tensors.torch_internals import sequence_number_of
from ....base.stacks import Site
from ....context import Context
from ....ops.training import Backward

COMPILED = "CompiledFunction"
#: Nodes that only rearrange or cast values.
REARRANGES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Alias", "Clone"}
    | {"ToCopy", "Expand"}
)


def kind_of(node: Any) -> str:
    """Such as "Softmax" for SoftmaxBackward0."""
    return type(node).__name__.partition("Backward")[0]


def source_of(node: Any, across: frozenset[str] = REARRANGES) -> Any:
    """The node that computed this one's values, which may be itself. None stays None."""
    while kind_of(node) in across:
        node = inputs_of(node)[0]
    return node


def is_from_compiled_code(tensor: object) -> bool:
    return kind_of(source_of(node_of(tensor))) == COMPILED


def goes_through(backward: Backward, numbers: range) -> bool:
    """Whether it reaches a node with one of these sequence numbers."""
    roots = (node_of(each) or getattr(each, "node", None) for each in backward.roots)
    return any(sequence_number_of(node) in numbers for node in nodes_under(roots))


def site_of(node: Any, context: Context) -> Site | None:
    """None if its operation was not watched."""
    found = context.threads.forward_of(node, context.threads.current())
    return found[0] if found else None


class Graph:
    @classmethod
    def of(cls, backward: Backward) -> "Graph":
        if cls not in backward.memo:
            backward.memo[cls] = cls(backward)
        return backward.memo[cls]  # type: ignore[no-any-return]

    def __init__(self, backward: Backward) -> None:
        self._by_kind: dict[str, list[Any]] = {}
        self._users: dict[Any, list[Any]] = {}
        for node in nodes_under(backward.roots):
            self._by_kind.setdefault(kind_of(node), []).append(node)
            for given in inputs_of(node):
                self._users.setdefault(given, []).append(node)

    def all(self, *kinds: str) -> list[Any]:
        return [node for kind in kinds for node in self._by_kind.get(kind, ())]

    def users_of(self, node: Any, across: frozenset[str] = REARRANGES) -> Iterator[tuple[Any, Any]]:
        """Each node that takes this one's values, with the node that it takes them from."""
        pending, seen = [node], set()
        while pending:
            given = pending.pop()
            for user in self._users.get(given, ()):
                if kind_of(user) not in across:
                    yield user, given
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
