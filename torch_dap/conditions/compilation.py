"""Turns a resolved condition into a Python function of the facts, with its cheap tests first."""

import ast
import builtins
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from .analysis import words_in
from .patterns import MATCHERS
from .resolution import Fact, Match, is_not
from .words import FUNCTIONS, WORDS, Cost

_FACTS = "__facts"
_BUILTINS = {name: getattr(builtins, name) for name in FUNCTIONS}


def compile_test(tree: ast.expr) -> Callable[[Any], Any]:
    """Raises SyntaxError for the few mistakes that Python finds only when it compiles."""
    writer = _Writer()
    parameters = ast.arguments(posonlyargs=[], args=[ast.arg(_FACTS)], kwonlyargs=[], kw_defaults=[], defaults=[])
    function = ast.Expression(ast.Lambda(parameters, writer.test(tree)))
    with warnings.catch_warnings(action="ignore"):
        code = compile(ast.fix_missing_locations(function), "<condition>", "eval")
    compiled: Callable[[Any], Any] = eval(code, writer.namespace)
    return compiled


def truth_of(value: Any) -> bool:
    if hasattr(value, "numel") and hasattr(value, "dtype") and value.numel() != 1:
        raise ValueError(
            f"the condition gave a tensor of {value.numel()} elements, which is neither true nor false; "
            "end it with .any() or .all()"
        )
    return bool(value)


def _differs(left: Any, right: Any) -> Any:
    """`!=`, but false like every other comparison when a statistic has no value."""
    return left != right if left == left and right == right else False


def _cost(node: ast.expr) -> Cost:
    return max((WORDS[word].cost for word in words_in(node)), default=Cost.FREE)


def _is_inequality_of_statistic(node: ast.Compare) -> bool:
    is_inequality = [type(relation) for relation in node.ops] == [ast.NotEq]
    return is_inequality and _cost(node) is Cost.STATISTIC and "torch" not in words_in(node)


def _may_raise(node: ast.expr) -> bool:
    return any(
        isinstance(part, ast.Subscript | ast.Attribute | ast.BinOp | ast.Call)
        or (isinstance(part, Fact) and WORDS[part.word].kind == "object")
        for part in ast.walk(node)
    )


def _cheapest_first(tests: list[ast.expr]) -> list[ast.expr]:
    """A test that may raise stays behind all that were written before it, since they may be its guards."""
    ranks: list[Cost] = []
    for test in tests:
        ranks.append(max([_cost(test), *ranks]) if _may_raise(test) else _cost(test))
    return [test for _, test in sorted(zip(ranks, tests, strict=True), key=lambda ranked: ranked[0])]


class _Writer:
    """Writes a new tree of plain Python, and leaves the resolved one as it is."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__builtins__": {**_BUILTINS, "__import__": builtins.__import__}}

    def test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return ast.BoolOp(node.op, [self.test(value) for value in _cheapest_first(node.values)])
        written: ast.expr = self._write(node)
        return self._call(truth_of, written) if words_in(node) & {"t", "torch"} else written

    def _write(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._write(item) for item in node]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, Fact):
            # A missing name is empty text, so that `'attn' in module` is false outside any module.
            is_text = WORDS[node.word].kind == "text"
            return ast.BoolOp(ast.Or(), [self._read(node), ast.Constant("")]) if is_text else self._read(node)
        if isinstance(node, Match):
            return self._match(node)
        if isinstance(node, ast.UnaryOp) and is_not(node):
            return ast.UnaryOp(node.op, self.test(node.operand))
        if isinstance(node, ast.Compare) and _is_inequality_of_statistic(node):
            return self._call(_differs, self._write(node.left), self._write(node.comparators[0]))
        return type(node)(**{name: self._write(value) for name, value in ast.iter_fields(node)})

    def _read(self, fact: Fact) -> ast.expr:
        return ast.Attribute(ast.Name(_FACTS, ast.Load()), fact.word, ast.Load())

    def _match(self, match: Match) -> ast.expr:
        matcher = MATCHERS[match.word]
        subject = self._read(match.subject) if isinstance(match.subject, Fact) else self._write(match.subject)
        test = partial(matcher.matches_any, patterns=match.patterns)
        # Names come again in every step. Addresses never do, and a symbolic size cannot be hashed.
        known = self._call(test if match.word in ("address", "shape") else lru_cache(4096)(test), subject)
        if match.computed is None:
            return known
        computed = self._call(matcher.matches_any_unread, subject, self._write(match.computed))
        return ast.BoolOp(ast.Or(), [known, computed])

    def _call(self, helper: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        name = f"__helper{len(self.namespace)}"
        self.namespace[name] = helper
        return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
