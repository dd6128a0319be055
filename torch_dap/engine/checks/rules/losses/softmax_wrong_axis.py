"""A softmax runs along the wrong axis.

It runs along the only output feature of a layer, so that every result is 1, and then weights a pooling or feeds a loss.
Or `log_softmax` feeds `nll_loss`, and the probabilities of a sample's classes do not add up to 1.

It is quiet about a square table whose targets are its diagonal, as in contrastive losses, about Sinkhorn's iteration,
and about attention over one token or one expert.

Example:
    scores = nn.Linear(width, 1)(tokens)  # [batch, tokens, 1]
    pooled = (scores.softmax(dim=-1) * tokens).sum(1)  # every weight is 1

Fix: Normalise along the axis of the classes or the tokens.
"""

from typing import Any

import torch
from torch import Tensor

from .....tensors.graphs import inputs_of, node_of
from .....tensors.torch_internals import saved_axes, shape_of_result
from ....base.stacks import Site
from ....ops.finite import dense, read
from ....ops.operation import Operation
from ....ops.training import Backward
from ..observed.graph import COMPILED, REARRANGES, Graph, kind_of, site_of, source_of
from ..observed.program import Observed
from ..rule import SilentRule

_KEEPS_FEATURES = REARRANGES | {"Tanh", "Relu", "LeakyRelu", "Gelu", "Sigmoid", "MaskedFill", "Div", "Add"}
_LOSSES = ("NllLoss", "NllLoss2D", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "MseLoss")
_TOLERANCE = 0.1
_ROUNDING = 0.01


class SoftmaxWrongAxis(SilentRule):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._judged: set[Site] = set()

    def before_backward(self, backward: Backward) -> None:
        if not (backward.accumulates and self.attention.hears_operations):
            return
        graph = Graph.of(backward)
        for softmax in graph.all("Softmax", "LogSoftmax"):
            if _is_along_only_feature(softmax):
                site = site_of(softmax, self.context) or self.here()
                # With soft targets, `cross_entropy` is made of plain arithmetic.
                is_loss = any(place.function == "cross_entropy" for place in site.stack.places[:1])
                user = softmax if is_loss else _pooling_or_loss(softmax, graph)
                if user and site not in self._judged:
                    self._judged.add(site)
                    self.warn(
                        "A softmax runs along an axis of size 1",
                        site,
                        f"Its input has the shape {shape_of_result(softmax)}, so every probability is 1 and the layer "
                        "before it gets no gradient.",
                        [("used by", site_of(user, self.context))],
                    )

    def operation(self, operation: Operation) -> None:
        if operation.name not in ("nll_loss_forward", "nll_loss2d_forward"):
            return
        scores, target = operation.args[:2]
        given = node_of(scores)
        softmax = source_of(given)
        if kind_of(softmax) == "Log":
            given = inputs_of(softmax)[0]
            softmax = source_of(given)
        elif kind_of(softmax) == "Softmax":
            return
        if kind_of(softmax) not in ("Softmax", "LogSoftmax", COMPILED) or scores.dim() < 2:
            return
        is_compiled = kind_of(softmax) == COMPILED
        site = (None if is_compiled else site_of(softmax, self.context)) or operation.site
        if site in self._judged or (given is softmax and 1 in (axis % scores.dim() for axis in saved_axes(softmax))):
            return
        self._judged.add(site)
        if is_compiled and not _is_normalised_along_some_axis(scores):
            return
        if (sums := _sums_over_classes(scores, target)) and max(abs(each - 1) for each in sums) > _TOLERANCE:
            self.warn(
                "A softmax does not run along the classes",
                site,
                f"The probabilities of a sample's {scores.shape[1]} classes add up to between {sums[0]:.2g} and "
                f"{sums[1]:.2g}, not to 1.",
                [("given to nll_loss", operation.site)],
                operation,
            )


def _sums_over_classes(scores: Tensor, target: Tensor) -> list[float] | None:
    """The least and the greatest. None for a square table of pairs."""
    values, labels = dense(scores), dense(target)
    if values is None or labels is None or not values.numel():
        return None
    if values.shape == (len(values), len(values)) and labels.equal(torch.arange(len(values)).to(labels)):
        return None
    return torch.stack(values.logsumexp(1).float().exp().aminmax()).tolist()


def _is_normalised_along_some_axis(scores: Tensor) -> bool:
    values = dense(scores)
    if values is None or not values.numel():
        return False
    return min(read([values.float().logsumexp(axis).abs().max() for axis in range(values.dim())])) < _ROUNDING


def _is_along_only_feature(softmax: Any) -> bool:
    shape = shape_of_result(softmax)
    axis = saved_axes(softmax)[0] % len(shape) if shape else None
    if axis is None or shape[axis] != 1:
        return False
    layer = source_of(inputs_of(softmax)[0], across=_KEEPS_FEATURES)
    if kind_of(layer) == "Convolution":
        return axis == 1 and shape_of_result(layer)[1] == 1
    if kind_of(layer) not in ("Addmm", "Mm") or kind_of(source_of(inputs_of(layer)[-1])) != "AccumulateGrad":
        return False
    return axis == len(shape) - 1 and axis > 0 and shape_of_result(layer)[-1] == 1


def _pooling_or_loss(softmax: Any, graph: Graph) -> Any:
    """A pooling adds up several of its results, which the weighting of one token or one expert does not."""
    for user, given in graph.users_of(softmax, across=REARRANGES | {"Log", "Select"}):
        kind = kind_of(user)
        if kind in _LOSSES:
            return user
        if kind in ("Bmm", "Mm") and shape_of_result(given)[-1 if inputs_of(user)[0] is given else -2] > 1:
            return user
        for total, product in graph.users_of(user, across=frozenset()) if kind == "Mul" else ():
            weights, rank = shape_of_result(given), len(shape_of_result(product))
            adds_up = kind_of(total) in ("Sum", "Mean") and len(weights) == rank and kind_of(given) != "Expand"
            if adds_up and any(weights[axis] > 1 for axis in saved_axes(total)):
                return user
    return None
