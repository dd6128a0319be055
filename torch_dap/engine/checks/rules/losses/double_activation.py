"""A loss that takes logits is given probabilities.

With only views, casts and indexing between them, a softmax feeds `cross_entropy`, `log_softmax` or
`Categorical(logits=...)`, or a sigmoid feeds `binary_cross_entropy_with_logits`. Or a softmax feeds `nll_loss`, which
takes log-probabilities. The model still learns, but slowly, and it can never become confident. The softmax of a
compiled model cannot be seen, so there the rule goes by the values, and names the loss.

It is quiet about `log_softmax` applied twice, which changes nothing, about soft targets, about gates, and about losses
that are built from probabilities on purpose, such as focal loss and `1 + nll_loss(probabilities)`.

Example:
    probabilities = model(inputs).softmax(dim=1)
    loss = F.cross_entropy(probabilities, labels)  # applies softmax again

Fix: Give the loss the logits, or give nll_loss the result of log_softmax.
"""

from typing import Any

import torch
from torch import Tensor

from .....tensors.graphs import inputs_of
from .....tensors.torch_internals import saved_axes, saved_number, shape_of_result
from ....base.stacks import Site, Stack
from ....ops.finite import dense, read
from ....ops.operation import Operation
from ....ops.training import Backward
from ..observed.graph import COMPILED, REARRANGES, Graph, is_from_compiled_code, kind_of, site_of, source_of
from ..observed.program import Observed
from ..rule import SilentRule

_KEEPS_VALUES = REARRANGES | {"Index", "IndexSelect", "Select", "Slice"}
_SCALES = frozenset({"Neg", "Mul", "Div"})
_TAKERS = ("log_softmax", "nll_loss_forward", "nll_loss2d_forward")
_NO_REDUCTION = 0
_FEWEST_VALUES = 8
_TOLERANCE = 0.01


class DoubleActivation(SilentRule):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._said: set[Site] = set()
        #: For each loss that is given the result of compiled code: whether that looks like a softmax's.
        self._gets_probabilities: dict[Stack, bool] = {}

    def operation(self, operation: Operation) -> None:
        is_due = operation.name in _TAKERS and operation.stack not in self._gets_probabilities
        if is_due and is_from_compiled_code(operation.args[0]):
            axis = operation.arguments.get("dim", 1)
            self._gets_probabilities[operation.stack] = _are_probabilities(operation.args[0], axis)

    def before_backward(self, backward: Backward) -> None:
        if not (backward.accumulates and self.attention.hears_operations):
            return
        graph = Graph.of(backward)
        for second in graph.all("LogSoftmax", "Logsumexp", "BinaryCrossEntropyWithLogits", "NllLoss", "NllLoss2D"):
            first, given_at = source_of(inputs_of(second)[0], _KEEPS_VALUES), site_of(second, self.context)
            is_compiled = kind_of(first) == COMPILED and given_at and self._gets_probabilities.get(given_at.stack)
            is_activation = is_compiled or kind_of(first) in ("Softmax", "Sigmoid")
            if is_activation and (taker := self._taker(first, second, graph)):
                site = (given_at if is_compiled else site_of(first, self.context)) or self.here()
                if site not in self._said:
                    self._said.add(site)
                    maker = "Compiled code" if is_compiled else f"A {kind_of(first).lower()}"
                    takes = "log-probabilities" if taker == "nll_loss" else "logits"
                    self.warn(
                        f"{maker} makes probabilities for a loss that takes {takes}",
                        site,
                        f"Its result goes straight into {taker}.",
                        [(f"given to {taker}", given_at)],
                    )

    def _taker(self, first: Any, second: Any, graph: Graph) -> str | None:
        """What the user called, if that should not follow the first."""
        kind = kind_of(second)
        if kind_of(first) == "Sigmoid":
            return "binary_cross_entropy_with_logits" if kind == "BinaryCrossEntropyWithLogits" else None
        if kind.startswith("NllLoss"):
            is_reduced = saved_number(second, "reduction") != _NO_REDUCTION
            return "nll_loss" if is_reduced and not _has_constant_added(second, graph) else None
        site = site_of(second, self.context)
        callers = site.stack.places[:1] if site else ()
        if kind == "Logsumexp":
            return "Categorical" if any(p.python_module == "torch.distributions.categorical" for p in callers) else None
        if kind == "LogSoftmax" and (kind_of(first) == COMPILED or _axis_size(first) == _axis_size(second)):
            return "cross_entropy" if any(place.function == "cross_entropy" for place in callers) else "log_softmax"
        return None


def _are_probabilities(tensor: Tensor, axis: int) -> bool:
    values = dense(tensor)
    if values is None or values.dim() < 2 or values.numel() < _FEWEST_VALUES:
        return False
    least, error = read([values.min().float(), (values.sum(axis, dtype=torch.float32) - 1).abs().max()])
    return least >= 0 and error < _TOLERANCE


def _axis_size(node: Any) -> int:
    shape = shape_of_result(node)
    return shape[saved_axes(node)[0]] if shape else 1


def _has_constant_added(loss: Any, graph: Graph) -> bool:
    users = (user for user, _ in graph.users_of(loss, across=_SCALES))
    return any(
        kind_of(user) == "Rsub" or (kind_of(user) in ("Add", "Sub") and None in inputs_of(user)) for user in users
    )
