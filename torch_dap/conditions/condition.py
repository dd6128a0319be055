"""A condition, checked and compiled."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import analysis
from .compilation import compile_test, truth_of
from .errors import ConditionError
from .resolution import Match, Resolver
from .source import Source
from .words import WORDS, Cost, Event


@dataclass(frozen=True)
class Condition:
    """Its methods take the facts: any object with one attribute for each word, which they read only as needed."""

    text: str
    event: Event
    words: frozenset[str]
    needs_values: bool
    """It reads the subject's elements."""
    first_step: int
    """It cannot hold in an earlier step."""
    needs_birth: bool
    """It cannot hold unless `new_nan` or `new_inf` does."""
    name_patterns: tuple[tuple[str, str], ...]
    """Each glob that `module` or `param` is compared with, after its word."""
    warnings: tuple[str, ...]
    _test: Callable[[Any], Any] = field(repr=False, compare=False)
    _test_of_place: Callable[[Any], Any] = field(repr=False, compare=False)
    _function: Callable[[Any], object] | None = field(default=None, repr=False)

    def holds(self, facts: Any) -> bool:
        """Raises whatever the user's expression raises."""
        return bool(self._test(facts))

    def could_hold(self, facts: Any) -> bool:
        """False when `op`, `module`, `phase`, `step`, `rank` and `address` already rule it out. Reads no others."""
        try:
            return bool(self._test_of_place(facts))
        except Exception:
            # Its guard may be among the tests left out. If not, `holds` raises the same to the caller.
            return True

    def __reduce__(self) -> tuple[Callable[[Any], "Condition"], tuple[object]]:
        return (of_function, (self._function,)) if self._function else (parse, (self.text,))


def parse(text: str) -> Condition:
    """Checks and compiles a condition, with or without `tensor:` before it. Raises ConditionError."""
    source = Source(text)
    resolver = Resolver(source)
    tree = resolver.tree
    words = analysis.words_in(tree)
    try:
        test = compile_test(tree)
    except SyntaxError as error:
        raise ConditionError(error.msg, 1, text) from None
    return Condition(
        text=source.text,
        event=analysis.event_of(tree, source),
        words=words,
        needs_values=any(WORDS[word].cost >= Cost.SCAN for word in words),
        first_step=analysis.first_step(tree),
        needs_birth=analysis.requires(tree, {"new_nan", "new_inf"}),
        name_patterns=_name_patterns(tree),
        warnings=tuple(dict.fromkeys(resolver.warnings)),
        _test=test,
        _test_of_place=compile_test(analysis.by_place_alone(tree)),
    )


def of_function(function: Callable[[Any], object]) -> Condition:
    """A condition on operations that passes each subject to the user's function."""
    return Condition(
        text=getattr(function, "__name__", type(function).__name__),
        event="operation",
        words=frozenset({"t"}),
        needs_values=True,
        first_step=0,
        needs_birth=False,
        name_patterns=(),
        warnings=(),
        _test=lambda facts: truth_of(function(facts.t)),
        _test_of_place=lambda facts: True,
        _function=function,
    )


def _name_patterns(tree: ast.expr) -> tuple[tuple[str, str], ...]:
    matches = (node for node in ast.walk(tree) if isinstance(node, Match) and node.word in ("module", "param"))
    return tuple((match.word, pattern) for match in matches for pattern in match.patterns if pattern is not None)
