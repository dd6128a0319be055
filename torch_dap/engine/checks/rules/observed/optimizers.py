"""The program's optimizers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from ....base.hits import serials
from ....base.stacks import Site
from ....check import Check, FunctionCall, Needs
from ....ops.history import UpdateCounts
from ....ops.training import Update
from .attention import Attention
from .tables import Labels, WeakTable

_LONGEST_REST = 12


@dataclass
class OptimizerFacts:
    #: None if it was made before the watching began.
    made_at: Site | None = None
    serial: int = field(default_factory=lambda: next(serials))
    made_in: int = 0
    updates: int = 0
    last_step: int | None = None


class Optimizers(Check):
    is_light = True

    def __init__(self, attention: Attention, here: Callable[[], Site], counts: UpdateCounts) -> None:
        self._counts, self._before = counts, counts.unannounced
        self._attention = attention
        self._here = here
        self._known: WeakTable[Optimizer, OptimizerFacts] = WeakTable()
        self._heard = 0
        #: What `updates` was when the newest was made.
        self.updates_before_newest = 0
        #: The parameters of those that have stepped. A model often outlives its optimizer.
        self.trained: Labels[bool] = Labels()

    @property
    def updates(self) -> int:
        """The steps of all of them together."""
        return self._heard + self._counts.unannounced - self._before

    def needs(self, step: int) -> Needs:
        return Needs(functions=[(Optimizer, "__init__")])

    def of(self, optimizer: Optimizer) -> OptimizerFacts:
        return self._known.ensure(optimizer, OptimizerFacts)

    def each(self) -> Iterator[tuple[Optimizer, OptimizerFacts, set[int]]]:
        """With the `id` of each of its parameters."""
        for optimizer, facts in self._known.items():
            yield optimizer, facts, set(map(id, parameters_of(optimizer)))

    def function_returned(self, call: FunctionCall) -> None:
        self.updates_before_newest = self.updates
        self._known.set(call.args[0], OptimizerFacts(self._here(), made_in=self._attention.step))

    def after_update(self, update: Update) -> None:
        facts = self._known.ensure(update.optimizer, OptimizerFacts)
        facts.updates += 1
        facts.last_step = self._attention.note_update(facts.last_step)
        self._heard += 1
        if facts.updates == 1:
            for parameter in update.with_gradients:
                self.trained.set(parameter, True)
            # One that has waited some steps, as a generator's does, may wait as long before its loss comes again.
            waited = self._attention.step - facts.made_in
            self._attention.look(waited + 2 if waited <= _LONGEST_REST else 0)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rates_of(optimizer: Optimizer) -> list[float] | None:
    """None if a group has no rate, or one that it would take a wait for the device to read."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    rates = [rate.item() if type(rate) is Tensor and rate.is_cpu and rate.numel() == 1 else rate for rate in rates]
    numbers = [float(rate) for rate in rates if isinstance(rate, int | float)]
    return numbers if len(numbers) == len(rates) else None


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")
