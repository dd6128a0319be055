"""The one table of what can be asked about an event and each of its outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...conditions import nearest
from ..errors import TraceError
from ..events import Event, RecordedTensor
from .selection import Selection

Row = dict[str, Any]


class Field(NamedTuple):
    read: Callable[[Event, RecordedTensor | None], Any]
    is_number: bool = False


def _of_event(name: str, is_number: bool = False) -> Field:
    return Field(lambda event, _: getattr(event, name), is_number)


def _of_tensor(name: str, is_number: bool = False) -> Field:
    return Field(lambda _, tensor: None if tensor is None else getattr(tensor, name), is_number)


def _statistic(name: str) -> Field:
    return Field(lambda _, tensor: getattr(tensor, name) if tensor is not None and tensor.measured else None, True)


def _amount(kind: str) -> Field:
    return Field(lambda event, _: event.amount if event.kind == kind else None, True)


def _producers(event: Event, _: object) -> list[str | None]:
    producers = (tensor.producer for tensor in event.inputs)
    return [producer.address if producer else None for producer in producers]


FIELDS: dict[str, Field] = {
    **{name: _of_event(name) for name in ("address", "path", "op", "phase", "module", "code")},
    "param": Field(lambda event, tensor: event.param or (tensor and tensor.param)),
    **{name: _of_event(name, is_number=True) for name in ("step", "rank", "started", "duration")},
    "process": Field(lambda event, _: event.part.name),
    "file": Field(lambda event, _: event.place and event.place.file),
    "line": Field(lambda event, _: event.place and event.place.line),
    "place": Field(lambda event, _: event.place and event.place.short),
    "stack": Field(lambda event, _: [str(frame) for frame in event.stack]),
    "inputs": Field(lambda event, _: [str(tensor) for tensor in event.inputs]),
    "producers": Field(_producers),
    "output": Field(lambda _, tensor: tensor and str(tensor)),
    **{name: _of_tensor(name) for name in ("slot", "dtype", "shape", "device", "new_nan", "new_inf", "kept")},
    **{name: _of_tensor(name, is_number=True) for name in ("ndim", "numel")},
    **{name: _statistic(name) for name in ("nan_count", "inf_count", "posinf_count", "neginf_count")},
    **{name: _statistic(name) for name in ("min", "max", "absmax", "absmin", "mean", "std", "rms", "norm", "zeros")},
    "fingerprint": _statistic("fingerprint"),
    "grad_norm": _amount("grad_norm"),
    "change": _amount("change"),
    "values": Field(lambda _, tensor: tensor.load() if tensor is not None and tensor.kept else None),
}


def chosen_fields(names: str | Sequence[str]) -> dict[str, Field]:
    """From a list of names, or from one text with commas."""
    chosen = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    for name in chosen:
        if name not in FIELDS:
            guess = nearest(name, FIELDS)
            advice = f"did you mean '{guess}'?" if guess else f"the fields are {', '.join(FIELDS)}"
            raise TraceError(f"there is no field {name!r}: {advice}")
    return {name: FIELDS[name] for name in chosen}


def subjects(events: Iterator[Event], selection: Selection) -> Iterator[tuple[Event, RecordedTensor | None]]:
    """Each chosen output. An operation that gives no tensor, such as `item`, appears once with None."""
    for event in events:
        if not event.outputs and selection.slot is None:
            yield event, None
        for tensor in selection.outputs(event):
            yield event, tensor


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
