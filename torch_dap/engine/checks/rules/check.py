"""The one check that holds all rules, so that a new plan costs the same however many there are."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...base.silent_rules import MODULES
from ...check import EVENTS, Check, FunctionCall, FunctionName, Hears, Needs
from ...context import Context
from ...ops.operation import Operation
from ...ops.training import ModuleCall
from .observed.program import Observed
from .rule import SilentRule

_Handlers = dict[str | tuple[str, FunctionName], list[tuple[Check, Callable[..., None]]]]
_OF_FUNCTIONS = ("function_called", "function_returned")


class Rules(Check):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._kinds = [_rule_in(module) for module in MODULES]
        self._needs: Needs | None = None
        #: What `_needs` was gathered for.
        self._step = 0
        self._settings: object = None
        self._is_used = True
        self.reset()

    def reset(self) -> None:
        if self._is_used:
            self._is_used, self._needs, self._is_close = False, None, False
            self._observed = Observed(self._context, self._replan)
            self._rules = [kind(self._observed) for kind in self._kinds]
            self._handlers: _Handlers = {}
            self._broken: set[type] = set()

    def needs(self, step: int) -> Needs:
        session = self._context.session
        if not self._observed.scopes():
            return Needs(events=(), until=step + 1 if session.scope.settings.steps else None)
        self._is_used = True
        needs, settings = self._needs, (session.ignored, session.endless_step)
        if needs is None or self._settings != settings or not self._step <= step < (needs.until or 0):
            self._step, self._settings = step, settings
            needs = self._needs = self._gather(step)
        return needs

    def operation(self, operation: Operation) -> None:
        if operation.node is None:
            self._tell("operation", operation)

    def module_called(self, call: ModuleCall) -> None:
        self._tell("module_called", call)
        if "operation" in self._handlers:
            call.wants_operations = True

    def function_called(self, call: FunctionCall) -> None:
        self._tell(("function_called", call.function), call)

    def function_returned(self, call: FunctionCall) -> None:
        self._tell(("function_returned", call.function), call)

    def finish(self) -> None:
        with self._context.shield():
            self._tell("finish")

    def _tell(self, event: Any, *arguments: object) -> None:
        for listener, handler in self._handlers.get(event, ()):
            try:
                handler(*arguments)
            except Exception as error:
                if getattr(error, "reaches_program", False):
                    raise
                self._context.session.fault(error, f"{getattr(listener, 'name', 'a part of the rules')} is off")
                self._broken.add(type(listener))
                self._replan()

    def _replan(self) -> None:
        self._needs = None
        self._context.session.replan()

    def _gather(self, step: int) -> Needs:
        attention = self._observed.attention
        attention.move_to(step)
        if self._is_close and not attention.is_close:
            for rule in self._rules:
                rule.look_ended()
        self._is_close = attention.is_close
        rules = [rule for rule in self._rules if not self._context.session.ignores(rule.name)]
        listeners = [each for each in (*self._observed.parts, *rules) if rules and type(each) not in self._broken]

        handlers: _Handlers = {}
        all_needs = [listener.needs(step) for listener in listeners]
        for listener, needs in zip(listeners, all_needs, strict=True):
            for key in _keys(listener, needs):
                handler = getattr(listener, key if isinstance(key, str) else key[0])
                handlers.setdefault(key, []).append((listener, handler))
        self._handlers = handlers
        is_light = all(getattr(listener, "is_light", False) for listener, _ in handlers.get("after_update", ()))
        skipped = () if attention.is_close or "operation" in handlers else ("module_called",)
        return Needs(
            hears=Hears.ALL if "operation" in handlers else Hears.NONE,
            events={key if isinstance(key, str) else key[0] for key in handlers},
            unshielded=("after_update",) if is_light else (),
            skips_repeats=(*skipped, "after_update") if skipped and is_light else skipped,
            functions={function for needs in all_needs for function in needs.functions},
            until=min((needs.until for needs in all_needs if needs.until is not None), default=None),
        )


def _keys(listener: Check, needs: Needs) -> list[Any]:
    """The events that it hears. Reads and detaching go with operations, and calls with `Needs.functions`."""
    keys: list[Any] = []
    for event in vars(type(listener)).keys() & set(EVENTS):
        if event in _OF_FUNCTIONS:
            keys += ((event, function) for function in needs.functions)
        elif event in ("operation", "value_read", "detached"):
            keys += [event] * (needs.hears is Hears.ALL)
        elif needs.events is None or event in needs.events or event == "finish":
            keys.append(event)
    return keys


def _rule_in(module: str) -> type[SilentRule]:
    members = vars(import_module(f".{module}", __package__)).values()
    (kind,) = (each for each in members if isinstance(each, type) and SilentRule in each.__bases__)
    return kind


def _passing_on(event: str) -> Callable[..., None]:
    def pass_on(self: Rules, *arguments: object) -> None:
        self._tell(event, *arguments)

    return pass_on


for _event in set(EVENTS) - vars(Rules).keys():
    setattr(Rules, _event, _passing_on(_event))
