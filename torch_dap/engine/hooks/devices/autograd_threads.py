"""Backward on an accelerator runs in one thread for each device, and each thread numbers its own autograd nodes.

Such threads make nodes when a checkpoint runs its forward again, and under `create_graph`.
"""

from collections.abc import Iterable, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor

from ....tensors.graphs import nodes_under
from ....tensors.torch_internals import has_function_mode
from ...context import Context
from ...ops.call_sites import MADE_IN_BACKWARD, Numbering
from ...ops.thread_state import ThreadState
from ...ops.training import leaves_under


def numbering_here(context: Context, state: ThreadState) -> Numbering:
    """For an operation of a backward that has left its caller's thread.

    Threads race, so an address would not repeat once a second one has run an operation.
    """
    ident = get_ident()
    if state.count == state.count_at_backward + 1:
        state.backward_thread = ident
    if ident != state.backward_thread:
        state.counted_from_start = False
    if ident == state.ident:
        return state
    state.sole_thread = None
    numberings = context.threads.autograd_threads
    return numberings.get(ident) or numberings.setdefault(ident, Numbering())


def begin_backward(context: Context, state: ThreadState, roots: Sequence[Any]) -> bool:
    """Returns what `end_backward` needs."""
    was_counted = state.counted_from_start
    state.count_at_backward, state.backward_thread = state.count, state.ident
    if state.mode is not None and not (len(roots) == 1 and _is_plain_and_on_host(roots[0])):
        with context.shield():
            tensors = [root for root in roots if isinstance(root, Tensor)]
            if not all(tensor.is_cpu for tensor in tensors):
                state.counted_from_start &= len({each.device for each in (*tensors, *leaves_under(roots))}) == 1
    return was_counted


def _is_plain_and_on_host(root: object) -> bool:
    return type(root) is Tensor and not has_function_mode() and root.is_cpu


def end_backward(state: ThreadState, was_counted: bool) -> None:
    state.sole_thread = state.ident
    state.counted_from_start |= was_counted


def mark_nodes(context: Context, state: ThreadState, outputs: Iterable[Any], older: Iterable[Any] = ()) -> None:
    """The nodes under `outputs`, but for those under `older`, were made in a backward."""
    if context.threads.autograd_threads and (state.mode is not None or context.plan.records_calls):
        with context.shield():
            for node in {*nodes_under(outputs)}.difference(nodes_under(older)):
                node.metadata[MADE_IN_BACKWARD] = True
