"""All that the rules share."""

import sys
from collections.abc import Callable

from torch import Tensor
from torch.nn import Module

from ....base.scope import Scope
from ....base.stacks import Site
from ....context import Context
from .attention import Attention
from .models import Models
from .optimizers import Optimizers
from .parameters import Parameters


class Observed:
    def __init__(self, context: Context, replan: Callable[[], None]) -> None:
        self.context = context
        self.replan = replan
        self.attention = Attention(context.session, replan)
        self.optimizers = Optimizers(self.attention, self.here, context.update_counts)
        self.models = Models(context, self.attention)
        self.parameters = Parameters(context, self.attention, self.here, replan)
        #: They hear each event before the rules do.
        self.parts = (self.attention, self.optimizers, self.models, self.parameters)

    def here(self) -> Site:
        return self.context.sites.here(sys._getframe(1))

    def scopes(self) -> list[Scope]:
        """Those that are in force in this step. With none, the user has asked for it to go unwatched."""
        session = self.context.session
        step, triggers = session.step, [each for each in session.triggers if each.condition and each.line is None]
        begun = [session.scope_of(each) for each in triggers if each.condition and each.condition.first_step <= step]
        return [scope for scope in (begun if triggers else [session.scope]) if scope.allows_step(step)]

    def is_trained(self, model: Module) -> bool:
        """Whether an optimizer that holds some of its parameters has stepped."""
        if any(map(self.optimizers.trained.get, model.parameters())):
            return True
        own = {id(parameter) for parameter in model.parameters()}
        return any(facts.updates and not own.isdisjoint(ids) for _, facts, ids in self.optimizers.each())

    def names(self, parameters: list[Tensor]) -> str:
        """Such as "head.weight and 3 more"."""
        known = {id(each): name for model in self.models.all()[::-1] for name, each in model.named_parameters()}
        first = known.get(id(parameters[0])) or f"a parameter of shape {list(parameters[0].shape)}"
        return first if len(parameters) == 1 else f"{first} and {len(parameters) - 1} more"
