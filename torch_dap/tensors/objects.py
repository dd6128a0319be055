"""Looking inside the program's objects without running their code."""

from typing import Any


def attributes_of(value: object) -> dict[str, Any]:
    """A copy of its own attributes, past any `__getattribute__`. Empty for an object that keeps none."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
