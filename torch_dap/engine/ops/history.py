"""How the job came to break, for a report to show: the last losses, gradient norms, backwards and updates."""

import math
import statistics
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...tensors.references import TensorRef, reference_to
from ..base.hits import History
from ..base.stacks import Site

_STEPS, _BACKWARDS = 256, 64
#: A gradient has grown once it stays this many times above its usual size.
_GROWTH = 10


class RecentSteps:
    def __init__(self) -> None:
        #: A step, its loss, and its gradients' owners and norms. The owners are shared while they stay the same.
        self._steps: deque[tuple[int, float | None, Sequence[TensorRef], array[float]]] = deque(maxlen=_STEPS)
        self._owners: Sequence[TensorRef] = ()
        #: Each backward that freed its graph, with its step. Last comes the number of the next autograd node.
        self.backwards: deque[tuple[Site, int, int]] = deque(maxlen=_BACKWARDS)
        self.updates: deque[tuple[Site, weakref.ref[Optimizer], int]] = deque(maxlen=_STEPS)

    @property
    def first_live_node(self) -> int:
        """Those that are numbered lower were made before the last backward that freed its graph."""
        return self.backwards[-1][2] if self.backwards else 0

    def clear(self) -> None:
        self.updates.clear()
        self._steps.clear()

    def note(self, step: int, loss: float | None, owners: Sequence[TensorRef], norms: Sequence[float]) -> None:
        """Of a step's losses, and of its norms, the last stands. With no owners, one norm is for all gradients."""
        if self._steps and self._steps[-1][0] == step:
            _, earlier_loss, *earlier = self._steps.pop()
            loss = earlier_loss if loss is None else loss
            owners, norms = (owners, norms) if norms else earlier  # type: ignore[assignment]
        if owners and owners is not self._owners and owners != self._owners:
            self._owners = owners
        self._steps.append((step, loss, owners and self._owners, array("d", norms)))

    def summary(self, name_of: Callable[[Tensor], str | None]) -> History | None:
        losses = tuple((step, loss) for step, loss, _, _ in self._steps if loss is not None)
        totals = tuple((step, math.hypot(*norms)) for step, _, _, norms in self._steps if norms)
        if len(losses) < 2 and len(totals) < 2:
            return None
        leaf, since = self._first_to_grow()
        return History(losses, totals, None if leaf is None else name_of(leaf), since)

    def _first_to_grow(self) -> tuple[Tensor | None, int | None]:
        series: dict[int, tuple[Tensor, list[tuple[int, float]]]] = {}
        for step, _, owners, norms in self._steps:
            for owner, norm in zip(owners, norms, strict=False):
                if (leaf := owner.get()) is not None and math.isfinite(norm):
                    series.setdefault(id(leaf), (leaf, []))[1].append((step, norm))
        grown = [(*growth, leaf) for leaf, norms in series.values() if (growth := _growth_of(norms))]
        since, _, first = min(grown, key=lambda each: each[:2], default=(None, None, None))
        return first, since


@dataclass
class _Count:
    steps: int = 0
    #: Tells when `load_state_dict` has replaced the counter in its state.
    counter: object = None


class UpdateCounts:
    """An optimizer's own count of steps differs from ours after a resume, and in a second training."""

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], Any] = lambda: None
        #: The latest one's count, and the `id` and length of its state, which loading or clearing changes.
        self._count, self._state = _Count(), (0, 0)
        #: The steps, of any optimizer, that sent no event.
        self.unannounced = 0

    def clear(self) -> None:
        self._latest = lambda: None

    @property
    def latest(self) -> tuple[Optimizer, int] | None:
        """The last optimizer to begin a step, and how many it has finished."""
        optimizer = self._latest()
        return None if optimizer is None else (optimizer, self._counts[optimizer].steps)

    def optimizers(self) -> list[Optimizer]:
        return [each for each in self._counts if isinstance(each, Optimizer)]

    def goes_on(self, optimizer: Optimizer) -> bool:
        """True where `begin` would learn nothing."""
        return self._latest() is optimizer and (id(optimizer.state), len(optimizer.state)) == self._state

    def begin(self, optimizer: Optimizer, read: Callable[[Any], int | None]) -> None:
        """`read` is seldom called, since the counter may be on a device."""
        if self._latest() is not optimizer:
            self._counts.setdefault(optimizer, _Count())
            self._latest = weakref.ref(optimizer)
        count, state = self._counts[optimizer], next(iter(optimizer.state.values()), None)
        self._count, self._state = count, (id(optimizer.state), len(optimizer.state))
        counter = state.get("step") if isinstance(state, dict) else None
        if isinstance(counter, Tensor):
            if count.counter is not reference_to(counter):
                is_loaded = count.counter is not None or not count.steps
                count.counter = reference_to(counter)
                if is_loaded and (value := read(counter)) is not None:
                    count.steps = value
        elif type(counter) is int:
            count.steps = max(counter, count.steps)

    def end_unannounced(self) -> None:
        self._count.steps += 1
        self.unannounced += 1

    def end(self, optimizer: object) -> None:
        (self._count if self._latest() is optimizer else self._counts.setdefault(optimizer, _Count())).steps += 1


def _growth_of(norms: list[tuple[int, float]]) -> tuple[int, float] | None:
    """The step since which it has stayed high, and how far it rose then, negated so that the least comes first."""
    usual = statistics.median(norm for _, norm in norms[: max(1, len(norms) // 4)])
    growth = None
    for step, norm in reversed(norms):
        if not norm > _GROWTH * usual > 0:
            break
        growth = (step, -norm / usual)
    return growth
