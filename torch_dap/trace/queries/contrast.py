"""`compare`: a module's input against its output, or one step against another."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ...conditions.globs import matches
from ..errors import TraceError
from ..events import Event, RecordedTensor
from ..sites import segments
from .alignment import Aligner
from .fields import Field, Row, is_missing
from .selection import Selection, path_matches

_WINDOW = 2000
Subject = tuple[Event, RecordedTensor]


def modules_matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """A pattern is a dotted name as in conditions, or a path with or without `forward/`."""
    found: dict[str, None] = {}
    for pattern in patterns:
        glob = pattern.removeprefix("forward/")
        chosen = [name for name in names if matches(name, pattern) or path_matches("/".join(segments(name)), glob)]
        if not chosen:
            raise TraceError(f"no recorded module matches {pattern!r}: `torch-dap trace info` lists them")
        found.update(dict.fromkeys(chosen))
    return list(found)


def across_modules(events: Iterable[Event], modules: list[str], fields: Mapping[str, Field]) -> Iterator[Row]:
    """A call is an unbroken run of forward operations inside a module; the last one gives its output."""
    calls: dict[tuple[str | None, str], tuple[int, Event]] = {}
    inside: dict[str | None, set[str]] = {}
    for event in events:
        if event.kind != "operation":
            continue
        if event.module not in inside:
            inside[event.module] = {module for module in modules if _contains(module, event.module)}
        running = inside[event.module] if event.phase == "forward" else set()
        for thread, module in [key for key in calls if key[0] == event.site.thread and key[1] not in running]:
            yield from _call_rows(module, *calls.pop((thread, module)), fields)
        for module in sorted(running) if event.outputs else ():
            key = (event.site.thread, module)
            calls[key] = (calls[key][0] if key in calls else event.id, event)
    for (_, module), call in calls.items():
        yield from _call_rows(module, *call, fields)


def across_steps(
    first: Iterable[Event], second: Iterable[Event], selection: Selection, fields: Mapping[str, Field]
) -> Iterator[Row]:
    seen: Counter[str] = Counter()
    for a, b in Aligner(_WINDOW).pairs(first, second):
        if a is not None and b is not None:
            for one, other in zip(selection.outputs(a), selection.outputs(b), strict=False):
                subject = {"path": a.path, "rank": a.rank, "call": seen[a.path], "slot": one.slot}
                yield from ({**subject, **row} for row in _rows((a, one), (b, other), fields, ("first", "second")))
            seen[a.path] += 1


def _contains(outer: str, inner: str | None) -> bool:
    return inner is not None and (not outer or inner == outer or inner.startswith(outer + "."))


def _call_rows(module: str, first: int, last: Event, fields: Mapping[str, Field]) -> Iterator[Row]:
    if (entering := _input_of(first, last)) is not None:
        for row in _rows(entering, (last, last.outputs[0]), fields, ("input", "output")):
            yield {"module": module, "step": last.step, "rank": last.rank, **row}


def _input_of(first: int, last: Event) -> Subject | None:
    """Follow the data back from the output, first arguments first, to what came in from outside.

    A tensor that an earlier operation of the step made wins over one with no producer, which may be a buffer.
    """
    unmade: Subject | None = None
    visited: set[tuple[int, int]] = set()
    waiting = [(last, tensor) for tensor in reversed(last.inputs)]
    while waiting:
        reader, tensor = waiting.pop()
        if tensor.is_parameter or tensor.key in visited:
            continue
        visited.add(tensor.key)
        producer = tensor.producer
        if producer is None or producer.step != last.step:
            unmade = unmade or (reader, tensor)
        elif producer.id < first:
            return reader, tensor
        else:
            waiting += [(producer, each) for each in reversed(producer.inputs)]
    return unmade


def _rows(one: Subject, other: Subject, fields: Mapping[str, Field], names: tuple[str, str]) -> Iterator[Row]:
    for name, field in fields.items():
        before, after = field.read(*one), field.read(*other)
        if not (is_missing(before) and is_missing(after)):
            has_ratio = field.is_number and before and not is_missing(after)
            yield {"field": name, names[0]: before, names[1]: after, "ratio": after / before if has_ratio else math.nan}
