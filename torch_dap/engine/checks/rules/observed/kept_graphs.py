"""Which graphs are still alive, what keeps them, and what they cost."""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .....tensors.graphs import node_of, nodes_under
from .....tensors.torch_internals import base_of, hide_from_compiler, saved_tensors_of
from ....base.stacks import Site
from ....context import Context
from .tables import storage_of

MOST_SEARCHED = 200
_MOST_MEASURED = 200_000


class Tag:
    """Only the nodes of one graph hold it, in their metadata, so it lives exactly as long as one of them does."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class Keeper:
    """Of the tensors that keep tagged graphs alive, the one that keeps the most, or else the oldest."""

    tensor: Tensor
    graphs: int
    #: What each graph adds, in words.
    growth: str
    #: The tensors that keep the same graphs, with itself.
    peers: tuple[Tensor, ...]


def find_keeper(key: str, tags: dict[int, weakref.ref[Tag]], graphs_alive: int) -> Keeper | None:
    found = []
    for tensor in [each for each in gc.get_objects() if type(each) is Tensor and node_of(each) is not None]:
        nodes = islice(nodes_under([tensor]), MOST_SEARCHED)
        met: Iterable[Tag] = filter(None, (node.metadata.get(key) for node in nodes if node.next_functions))
        # Others are from an earlier look, or from an earlier program in this process.
        if numbers := {tag.number for tag in met if tag.number in tags and tags[tag.number]() is tag}:
            found.append((numbers, tensor))
    if not found:
        return None
    most, keeper = max(found, key=lambda each: (len(each[0]), -min(each[0])))
    growth = _growth([tensor for _, tensor in found], graphs_alive)
    return Keeper(keeper, len(most), growth, tuple(tensor for numbers, tensor in found if numbers == most))


def lists_holding(tensors: Iterable[Tensor], least_length: int) -> set[int] | None:
    """The `id` of each long list that has one of them as an item, or in an item. None if one has a `maxlen`."""
    holders = [each for each in gc.get_referrers(*tensors) if isinstance(each, list | deque | tuple | dict)]
    lists = (each for each in (*holders, *gc.get_referrers(*holders)) if isinstance(each, list | deque))
    long = [each for each in lists if len(each) >= least_length]
    return None if any(isinstance(each, deque) and each.maxlen for each in long) else set(map(id, long))


class Appends:
    """Appending runs no operation, so a profile function looks for it for a short while."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.site: Site | None = None

    def wait_for(self, lists: set[int], waits: Callable[[], bool]) -> None:
        context, self.site = self._context, None

        def on_call(frame: FrameType, event: str, callee: Any) -> None:
            if not (waits() and context.plan.is_on):
                sys.setprofile(None)
            elif event == "c_call" and callee.__name__ == "append" and id(callee.__self__) in lists:
                sys.setprofile(None)
                with context.shield():
                    self.site = context.sites.here(frame)

        if lists and sys.getprofile() is None:
            hide_from_compiler(on_call)
            sys.setprofile(on_call)


def _growth(roots: list[Tensor], graphs: int) -> str:
    nodes, sizes = 0, {}
    for node in islice(nodes_under(roots), _MOST_MEASURED):
        nodes += 1
        for tensor in saved_tensors_of(node):
            if not isinstance(base_of(tensor), Parameter) and (storage := storage_of(tensor)) is not None:
                sizes[storage.data_ptr()] = storage.nbytes()
    size = sum(sizes.values()) / graphs
    amount = f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
    return f"{round(nodes / graphs)} autograd nodes" + (f" and {amount} of saved tensors" if size >= 100 else "")
