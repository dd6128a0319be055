"""Build the expression for a part from the expression for the whole. None means that there is none."""

import ast
import keyword
from functools import lru_cache


def extended(expression: str | None, suffix: str) -> str | None:
    """`expression` followed by an index, attribute or call, in brackets if it needs them."""
    operand = expression and _as_operand(expression)
    return operand + suffix if operand else None


def attribute(expression: str | None, name: str) -> str | None:
    # Inside a class, Python would rewrite a name that begins with two underscores.
    if name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__"):
        return extended(expression, f".{name}")
    return expression and f"getattr({expression}, {name!r})"


def keyed(expression: str | None, key: object) -> str | None:
    return extended(expression, f"[{key!r}]") if type(key) in (str, int, bool) else None


@lru_cache(maxsize=256)
def _as_operand(expression: str) -> str | None:
    expression = expression.strip()
    try:
        node = ast.parse(f"{expression}.x", mode="eval").body
        if isinstance(node, ast.Attribute):
            return expression if "#" not in expression or node.attr == "x" else None
        ast.parse(f"({expression})", mode="eval")
    except (SyntaxError, ValueError):
        return None
    return f"({expression})"
