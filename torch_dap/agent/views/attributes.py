"""The `raw` row: an object's ordinary attributes."""

import inspect
import warnings
from collections.abc import Collection

from .expressions import attribute
from .view import Label, Row


def raw_row(value: object, expression: str | None, left_out: Collection[str] = ()) -> Row:
    view = Label(f"attributes of {type(value).__name__}", lambda reader: _attributes(value, expression, left_out))
    return Row("raw", expression=expression, view=view)


def _attributes(value: object, expression: str | None, left_out: Collection[str]) -> list[Row]:
    rows = []
    names = {name for name in (*dir(type(value)), *getattr(value, "__dict__", ())) if isinstance(name, str)}
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(names, key=lambda name: (name.startswith("_"), name)):
            if name.startswith("__") or name in left_out:
                continue
            try:
                member = getattr(value, name)
            except Exception as error:
                rows.append(Row(name, view=Label(f"unavailable: {str(error).partition(chr(10))[0]}")))
                continue
            if not inspect.isroutine(member):
                rows.append(Row(name, member, attribute(expression, name)))
    return rows
