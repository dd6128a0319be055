"""The `raw` row: an object's ordinary attributes."""

import inspect
import warnings
from collections.abc import Collection
from functools import cached_property, partial

from torch import Tensor

from ...tensors.summary import summarize
from .expressions import attribute
from .reader import Reader
from .view import Computed, Label, Row, View, first_line


def raw_row(value: object, expression: str | None, left_out: Collection[str] = ()) -> Row:
    view = Label(f"attributes of {type(value).__name__}", lambda reader: _attributes(value, expression, left_out))
    return Row("raw", expression=expression, view=view)


def _attributes(value: object, expression: str | None, left_out: Collection[str]) -> list[Row]:
    rows = []
    names = {name for name in (*dir(type(value)), *getattr(value, "__dict__", ())) if isinstance(name, str)}
    for name in sorted(names, key=lambda name: (name.startswith("_"), name)):
        if name.startswith("__") or name in left_out:
            continue
        member = attribute(expression, name)
        if isinstance(inspect.getattr_static(value, name, None), property | cached_property):
            rows.append(Row(name, expression=member, view=Computed(partial(_property, value, name, member))))
        else:
            rows.append(_read(value, name, member))
    return [row for row in rows if not inspect.isroutine(row.value)]


def _property(value: object, name: str, expression: str | None, reader: Reader) -> View | None:
    """Only on a click, since a property can change things: reading a spectral-normed weight advances its iteration."""
    if not reader.is_patient:
        return None
    row = _read(value, name, expression)
    return row.view or Label(
        summarize(row.value) if isinstance(row.value, Tensor) else repr(row.value), lambda _: [row]
    )


def _read(value: object, name: str, expression: str | None) -> Row:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Row(name, getattr(value, name), expression)
    except Exception as error:
        return Row(name, view=Label(f"unavailable: {first_line(error)}"))
