"""Shape patterns: `(None, 3, ...)` and `"b 3 h h"`."""

import re
from collections.abc import Sequence
from types import EllipsisType

Size = int | str | EllipsisType | None
ShapePattern = tuple[Size, ...]

_ANY_SIZE = ("_", "?", "None", "-1")
_ANY_SIZES = re.compile(r"\.\.\.|…|\*\w*")


def pattern_of(value: object) -> ShapePattern:
    """Reads a pattern as the user wrote it. Raises ValueError when it is not one."""
    if isinstance(value, str):
        inside = value.strip()
        if inside[:1] + inside[-1:] in ("()", "[]"):
            inside = inside[1:-1]
        value = inside.replace(",", " ").split()
    # `(3)` is the usual slip for `(3,)`.
    sizes = tuple(map(_size_of, value if isinstance(value, tuple | list) else [value]))
    if sizes.count(...) > 1:
        raise ValueError("a shape pattern can hold only one '...'")
    return sizes


def _size_of(value: object) -> Size:
    if value is None or value is ...:
        return value
    if isinstance(value, int | str) and not isinstance(value, bool):
        text = str(value)
        if text in _ANY_SIZE:
            return None
        if _ANY_SIZES.fullmatch(text):
            return ...
        if text.isdecimal():
            return int(text)
        if text.isidentifier():
            return text
    raise ValueError(f"{value!r} is not a size; use a whole number, a name, None or '...'")


def matches(shape: Sequence[int], pattern: ShapePattern) -> bool:
    if ... in pattern:
        gap = pattern.index(...)
        pattern = pattern[:gap] + (None,) * (len(shape) - len(pattern) + 1) + pattern[gap + 1 :]
    if len(pattern) != len(shape):
        return False
    named: dict[str, int] = {}
    return all(
        wanted is None or size == (named.setdefault(wanted, size) if isinstance(wanted, str) else wanted)
        for size, wanted in zip(shape, pattern, strict=True)
    )
