"""Weights get gradients, and no optimizer updates them.

It speaks in four cases. A trained model runs a layer that it does not register, because the layer is in a plain list or
is made anew in each call. A parameter was made after the optimizer, which still holds the one that it replaced. An
optimizer never steps, though twenty backward passes reached only its weights. Or an optimizer holds nothing that gets
a gradient, from the start or since the model was replaced, as by a copy.

It is quiet about weights that were loaded or copied, such as a pretrained backbone or a target network, about weights
that are updated by hand, about gradients that the program reads instead, and about a registered layer that is simply
left out of the optimizer.

Example:
    self.layers = [nn.Linear(64, 64) for _ in range(4)]  # not in model.parameters()

Fix: Register each layer, as nn.ModuleList does, make the optimizer after the model is complete, and step it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ....base.hits import Hit
from ....base.stacks import Site
from ....ops.operation import Operation
from ....ops.table import tensors_in
from ....ops.training import Backward, Uncaught, Update
from ..observed.optimizers import parameters_of
from ..observed.program import Observed
from ..observed.tables import Labels, WeakTable
from ..observed.values import Stamp, are_equal, are_nonzero, copy_of, gradient_stamp, spread
from ..rule import LONG_ENOUGH, STEPS_RUNNING, SilentRule

_FEWEST_BACKWARDS = 20
#: Where the gradients are never cleared, the first step may be a long accumulation.
_LONGEST_ACCUMULATION = 10 * LONG_ENOUGH
_MOST_SUSPECTS = 8
#: It fits into the short looks that come now and then.
_FEWEST_EMPTY_STEPS = 5
_ROUTINE_READERS = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler")
_MOST_IN_A_CONTAINER = 1000


@dataclass
class _Outsider:
    """A parameter that gets gradients and is in no optimizer."""

    what: str
    site: Site
    detail: str
    since: int
    copy: Tensor | None


@dataclass
class _Idle:
    """The backward passes so far, while no optimizer has stepped since the newest was made."""

    site: Site
    made_at: Site | None
    copies: dict[int, Tensor | None]
    backwards: int = 0
    clears: bool = False
    gradients: Labels[bool] = field(default_factory=Labels)


@dataclass
class _Replaced:
    """Weights in no optimizer that have begun to get gradients, while one that has trained others gets none."""

    site: Site
    names: str
    copies: dict[int, Tensor | None]
    updates: int = 0
    #: What the optimizer found at the first of those updates, which may be left from before.
    gradients: list[Tensor | None] = field(default_factory=list)
    stamps: list[Stamp | None] = field(default_factory=list)


class NeverUpdated(SilentRule):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._classified: set[int] = set()
        self._outsiders: dict[int, _Outsider] = {}
        #: For each place at which a running model makes a layer, the steps in which it did.
        self._made_in_calls: dict[Site, set[int]] = {}
        self._said: set[Site] = set()
        self._idle: _Idle | None = None
        #: The count of updates at which a suspicion was last given up.
        self._acquitted_at: int | None = None
        self._reaches_optimizer = False
        self._replaced: WeakTable[Optimizer, _Replaced] = WeakTable()
        self._fed_by_hand: WeakTable[Optimizer, bool] = WeakTable()

    def look_ended(self) -> None:
        self._replaced.clear()

    def before_backward(self, backward: Backward) -> None:
        if (idle := self._idle) and not idle.clears and idle.backwards < _FEWEST_BACKWARDS:
            idle.clears = all(each.grad is None for each in self._held().values())

    def after_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        if not self._may_be_idle():
            self._idle = None
        if self._idle and self._idle.backwards >= _FEWEST_BACKWARDS:
            self._count_idle(self._idle)
        elif self._may_be_idle():
            self._suspect_idle(backward.parameters)
        if self.attention.is_close and self.observed.optimizers.updates:
            held = self._held()
            outside = [each for each in backward.parameters if id(each) not in held]
            outside = [each for each in outside if isinstance(each, Parameter)]
            self._reaches_optimizer |= any(id(each) in held for each in backward.parameters)
            unknown = [each for each in outside if id(each) not in self._classified]
            if unknown and not self._awaits_a_first_step(backward.parameters):
                self._classify(unknown)
                self._suspect_replaced(unknown, backward.parameters)
            if self._replaced:
                self._judge_replaced(backward.parameters)
            self._note_new_layers(outside)
            self._judge([each for each in outside if id(each) in self._outsiders])

    def wants_operations(self) -> bool:
        return self.attention.hears_operations and self._may_be_idle()

    def operation(self, operation: Operation) -> None:
        """Gradients may be all that the program is after, as in pruning. Torch itself clips and clears them."""
        if (idle := self._idle) and any(map(idle.gradients.get, tensors_in(operation.args))):
            callers = {place.python_module for place in operation.stack.places}
            if callers.isdisjoint(_ROUTINE_READERS) and not (operation.info.is_view or operation.writes):
                self._acquit_idle()

    def before_update(self, update: Update) -> None:
        if not self.observed.optimizers.of(update.optimizer).updates and self._may_be_new_training():
            self._reaches_optimizer = False
            self._classified.clear()
        self._reaches_optimizer |= bool(update.with_gradients)
        if replaced := self._replaced.get(update.optimizer):
            self._count_empty_step(replaced, update)
        self._acquit_idle()

    def exception(self, uncaught: Uncaught) -> None:
        self._acquit_idle()

    def hit(self, hit: Hit) -> None:
        self._acquit_idle()

    def finish(self) -> None:
        if self._idle and self._idle.backwards >= _FEWEST_BACKWARDS and self._may_be_idle():
            self._say_idle(self._idle)

    def _held(self) -> dict[int, Tensor]:
        return {id(each): each for one, _, _ in self.observed.optimizers.each() for each in parameters_of(one)}

    # Parameters in no optimizer

    def _awaits_a_first_step(self, reached: list[Tensor]) -> bool:
        ids = set(map(id, reached))
        holders = [facts for _, facts, held in self.observed.optimizers.each() if not held.isdisjoint(ids)]
        return bool(holders) and not any(facts.updates for facts in holders)

    def _classify(self, parameters: list[Tensor]) -> None:
        self._classified.update(map(id, parameters))
        models = self.observed.models.all()
        registered = {id(each) for model in models for each in model.parameters()}
        trained = [model for model in models if self.observed.is_trained(model)]
        hidden = {key: found for model in trained for key, found in _hidden_in(model) if key not in registered}
        stale = self._optimizers_with_orphans(registered)
        for parameter in parameters:
            creation = self.observed.parameters.creation_of(parameter)
            holder, is_bare = hidden.get(id(parameter), ("", False))
            newer_than = [each for each in stale if creation and creation.serial > each[0]]
            if not self._reaches_optimizer and not hidden:
                site, what = self._last_made_at(), "The optimizer holds none of the weights that get gradients"
                detail = f"Backward reaches {self.observed.names(parameters)}, and no optimizer holds any of them."
            elif holder and (is_bare or self.observed.parameters.is_untouched(parameter)):
                site, what = creation.site if creation else self._last_made_at(), "Weights are never updated"
                detail = (
                    f"They get gradients, but {holder} is a plain container, so model.parameters() leaves them out."
                )
            elif creation and newer_than and id(parameter) in registered:
                site, what = creation.site, "Weights that are made after their optimizer are never updated"
                detail = (
                    f"{self.observed.names([parameter])} gets gradients and is in no optimizer, which holds a "
                    "parameter that the model no longer has."
                )
            else:
                continue
            if site not in self._said and sum(each.site is site for each in self._outsiders.values()) < _MOST_SUSPECTS:
                self._outsiders[id(parameter)] = _Outsider(what, site, detail, self.step, copy_of(parameter))
            if not self._reaches_optimizer and len(self._outsiders) >= _MOST_SUSPECTS:
                break

    def _optimizers_with_orphans(self, registered: set[int]) -> list[tuple[int, Optimizer]]:
        return [
            (facts.serial, optimizer)
            for optimizer, facts, _ in self.observed.optimizers.each()
            if facts.made_at
            and facts.updates
            and any(_is_orphan(each, registered) for each in parameters_of(optimizer))
        ]

    def _last_made_at(self) -> Site:
        stepped = [facts.made_at for _, facts, _ in self.observed.optimizers.each() if facts.updates and facts.made_at]
        return stepped[-1] if stepped else self.here()

    def _judge(self, parameters: list[Tensor]) -> None:
        due = [each for each in parameters if self.step >= self._outsiders[id(each)].since + STEPS_RUNNING]
        outsiders = [self._outsiders.pop(id(each)) for each in due]
        same = are_equal([(outsider.copy, copy_of(each)) for outsider, each in zip(outsiders, due, strict=True)])
        self._said.update(outsider.site for outsider, is_same in zip(outsiders, same, strict=True) if not is_same)
        for outsider in outsiders:
            is_disproved = self._reaches_optimizer and outsider.what.startswith("The optimizer")
            if outsider.site not in self._said and not is_disproved:
                self._said.add(outsider.site)
                self.warn(outsider.what, outsider.site, outsider.detail, [("the optimizer", self._last_made_at())])

    def _note_new_layers(self, parameters: list[Tensor]) -> None:
        for creation in filter(None, map(self.observed.parameters.creation_of, parameters)):
            if creation.site.in_model and creation.step == self.step and creation.owner() is None:
                steps = self._made_in_calls.setdefault(creation.site, set())
                steps.add(self.step)
                if len(steps) >= STEPS_RUNNING and not creation.was_loaded and creation.site not in self._said:
                    self._said.add(creation.site)
                    detail = "Its weights get gradients, and are thrown away for new random ones."
                    self.warn("A layer is made anew in each call", creation.site, detail)

    # An optimizer whose model has been replaced

    def _suspect_replaced(self, newcomers: list[Tensor], reached: list[Tensor]) -> None:
        if any(id(each) in self._outsiders for each in newcomers):
            return
        optimizers, ids, shapes = self.observed.optimizers, set(map(id, reached)), {each.shape for each in newcomers}
        # Gradients that an optimizer takes, or that reach an input, give the backward a purpose of its own.
        is_vain = ids.isdisjoint(self._held()) and all(isinstance(each, Parameter) for each in reached)
        registered = {id(each) for model in self.observed.models.all() for each in model.parameters()}
        for optimizer, facts, held in optimizers.each():
            if not held.isdisjoint(ids) or self._replaced.get(optimizer) or self._fed_by_hand.get(optimizer):
                continue
            trained = {each.shape for each in parameters_of(optimizer) if optimizers.trained.get(each)}
            # No one sign is enough: an optimizer may rest while a teacher or a snapshot gets gradients in passing.
            signs = (is_vain, trained == shapes, held.isdisjoint(registered))
            if facts.updates and trained and sum(signs) >= 2:
                copies = {id(each): copy_of(each) for each in spread(newcomers, _MOST_SUSPECTS)}
                self._replaced.set(optimizer, _Replaced(self.here(), self.observed.names(newcomers), copies))

    def _count_empty_step(self, replaced: _Replaced, update: Update) -> None:
        """The program may bring the gradients over itself, as it does for master weights."""
        sample = spread(update.with_gradients, _MOST_SUSPECTS)
        gradients, stamps = [copy_of(each.grad) for each in sample], list(map(gradient_stamp, sample))
        if not replaced.updates:
            replaced.gradients, replaced.stamps = gradients, stamps
        replaced.updates += 1
        first = replaced.gradients
        # The same batch through the same weights gives equal gradients, but they are written anew.
        is_written = stamps != replaced.stamps and any(are_nonzero(gradients))
        if is_written or len(first) != len(gradients) or not all(are_equal(list(zip(first, gradients, strict=True)))):
            self._replaced.remove(update.optimizer)
            self._fed_by_hand.set(update.optimizer, True)

    def _judge_replaced(self, reached: list[Tensor]) -> None:
        by_id = {id(each): each for each in reached}
        for optimizer, replaced in self._replaced.items():
            if any(id(each) in by_id for each in parameters_of(optimizer)):
                self._replaced.remove(optimizer)
            elif replaced.updates >= _FEWEST_EMPTY_STEPS and by_id.keys() >= replaced.copies.keys():
                self._replaced.remove(optimizer)
                site = self.observed.optimizers.of(optimizer).made_at or replaced.site
                pairs = [(copy, copy_of(by_id[key])) for key, copy in replaced.copies.items()]
                if site not in self._said and self._held().keys().isdisjoint(replaced.copies) and all(are_equal(pairs)):
                    self._said.add(site)
                    detail = (
                        f"Its last {replaced.updates} steps had no new gradient. Backward now reaches "
                        f"{replaced.names}, which no optimizer holds and which do not change."
                    )
                    what = "The optimizer no longer holds the weights that get gradients"
                    self.warn(what, site, detail, [("first reached by", replaced.site)])

    # An optimizer that never steps

    def _may_be_new_training(self) -> bool:
        """No optimizer has stepped since the newest was made."""
        return self.observed.optimizers.updates == self.observed.optimizers.updates_before_newest

    def _may_be_idle(self) -> bool:
        return self._may_be_new_training() and self._acquitted_at != self.observed.optimizers.updates

    def _suspect_idle(self, reached: list[Tensor]) -> None:
        if not (reached and (self._idle or self.attention.hears_operations)):
            return
        ids = set(map(id, reached))
        holders = [facts for _, facts, held in self.observed.optimizers.each() if facts.made_at and ids <= held]
        if not holders or any(facts.updates for facts in holders):
            return
        if self._idle is None:
            copies = {id(each): copy_of(each) for each in spread(reached, _MOST_SUSPECTS)}
            self._idle = _Idle(self.here(), holders[0].made_at, copies)
        self._idle.backwards += 1
        for gradient in (each.grad for each in reached if self.attention.hears_operations):
            if gradient is not None:
                self._idle.gradients.set(gradient, True)
        if self._idle.backwards == _FEWEST_BACKWARDS:
            if self._is_unchanged(self._idle):
                self.steady_events = ("after_backward", "before_update", "exception", "hit")
                self.replan()
            else:
                self._acquit_idle()

    def _count_idle(self, idle: _Idle) -> None:
        idle.backwards += 1
        if idle.backwards >= (LONG_ENOUGH if idle.clears else _LONGEST_ACCUMULATION):
            if self._is_unchanged(idle):
                self._say_idle(idle)
            self._acquit_idle()

    def _is_unchanged(self, idle: _Idle) -> bool:
        held = self._held()
        return all(are_equal([(copy, copy_of(held.get(key))) for key, copy in idle.copies.items()]))

    def _say_idle(self, idle: _Idle) -> None:
        self._acquit_idle()
        detail = f"After {idle.backwards} backward passes it has not stepped, and its weights have not changed."
        self.warn(
            "No optimizer steps with the gradients computed", idle.site, detail, [("the optimizer", idle.made_at)]
        )

    def _acquit_idle(self) -> None:
        self._idle, self._acquitted_at = None, self.observed.optimizers.updates
        if self.steady_events:
            self.steady_events = ()
            self.replan()


def _is_orphan(parameter: Tensor, registered: set[int]) -> bool:
    return isinstance(parameter, Parameter) and id(parameter) not in registered and parameter.grad is None


def _hidden_in(model: Module) -> Iterator[tuple[int, tuple[str, bool]]]:
    """For the `id` of each parameter in a plain container: that attribute, and whether it is in no module."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name not in ("_parameters", "_modules", "_buffers"):
                holder = f"{type(module).__name__}.{name}"
                for item in _contents(value, depth=3):
                    own = item.parameters() if isinstance(item, Module) else [item]
                    yield from ((id(each), (holder, each is item)) for each in own)


def _contents(value: object, depth: int) -> Iterator[Module | Parameter]:
    if depth and isinstance(value, list | tuple | dict) and len(value) <= _MOST_IN_A_CONTAINER:
        for item in value.values() if isinstance(value, dict) else value:
            yield from [item] if isinstance(item, Module | Parameter) else _contents(item, depth - 1)
