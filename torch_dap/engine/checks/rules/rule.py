"""What every rule for a silent fault has."""

from collections.abc import Collection, Iterable

from ...base.hits import Origin
from ...base.silent_rules import name_of
from ...base.stacks import Site
from ...check import Check, FunctionName, Hears, Needs
from ...ops.operation import Operation
from .observed.program import Observed

#: A fault that recurs in this many steps is no accident of the first step, or of an epoch's end.
STEPS_RUNNING = 3
#: A rule that is certain only at the end says what it has seen after this many steps.
LONG_ENOUGH = 300


class SilentRule(Check):
    """Hears its events while the rules look closely, and `finish`. A reset replaces it with a new one.

    It hears no operation of a backward pass. When what `needs` would return has changed, call `replan`.
    """

    #: Events that it hears in every step. Their handlers must do next to nothing, and never read a tensor.
    steady_events: Collection[str] = ()
    #: Its `after_update` needs no shield, and may be left out for a step like the last, at a rate above zero.
    is_light = False
    #: Functions whose calls it hears while the rules look closely, and in every step.
    functions: Collection[FunctionName] = ()
    steady_functions: Collection[FunctionName] = ()

    def __init__(self, observed: Observed) -> None:
        self.name = name_of(type(self).__module__)
        self.observed = observed
        self.context = observed.context
        self.attention = observed.attention
        self.here = observed.here
        self.replan = observed.replan

    @property
    def step(self) -> int:
        return self.attention.step

    def needs(self, step: int) -> Needs:
        is_close = self.attention.is_close
        return Needs(
            hears=Hears.ALL if self.wants_operations() else Hears.NONE,
            events=None if is_close else self.steady_events,
            functions=(*self.steady_functions, *(self.functions if is_close else ())),
        )

    def wants_operations(self) -> bool:
        """Matters only to a rule that has the method `operation`."""
        return self.attention.hears_operations

    def look_ended(self) -> None:
        """Steps will now go unheard, so what it knows of the last one goes stale."""

    def warn(
        self,
        what: str,
        site: Site,
        detail: str,
        related: Iterable[tuple[str, Site | None]] = (),
        operation: Operation | None = None,
    ) -> None:
        """`what` is followed by "at file:line". Related places that are unknown, or the same, are left out."""
        for scope in self.observed.scopes():
            place = scope.blame(site.stack)
            if place and scope.allows_stack(site.stack) and (site.module is None or scope.allows_module(site.module)):
                origin = Origin(place.file, place.line, "", "forward", site.module, None, stack=site.stack.places)
                others = [(label, scope.blame(other.stack)) for label, other in related if other]
                places = [(label, other) for label, other in others if other and other != place]
                with self.context.shield():
                    self.context.delivery.warn(self.name, what, origin, [f"  {detail}"], places, operation)
                return
