"""`stat` and `prof`: many events folded into a few rows, in memory that does not grow with the trace."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...tensors.notation import BARS
from ..errors import TraceError
from ..events import Event, RecordedTensor
from ..part import Part
from .fields import Field, Row, is_missing

GROUPINGS = ("path", "module", "op", "phase", "param", "place", "rank", "all")
_SPARKLINE_WIDTH = 24
_DISTINCT_VALUES = 50
_OTHERS = "(others)"


class _Numbers:
    def __init__(self, width: int) -> None:
        self.count, self.low, self.high = 0, math.inf, -math.inf
        self.totals, self.counts = [0.0] * width, [0] * width
        #: Statistics leave NaN out, so without a mark the steps that matter most would look fine, or not show.
        self.spoiled: Counter[int] = Counter()

    def add(self, value: float, column: int) -> None:
        self.count += 1
        self.low, self.high = min(self.low, value), max(self.high, value)
        self.totals[column] += value
        self.counts[column] += 1

    def row(self) -> Row:
        means = [total / count if count else None for total, count in zip(self.totals, self.counts, strict=True)]
        bars = sparkline([math.nan if column in self.spoiled else mean for column, mean in enumerate(means)])
        low, mean, high = (self.low, sum(self.totals) / self.count, self.high) if self.count else (math.nan,) * 3
        counts = {"count": self.count, "with_nan": self.spoiled.total()}
        return {**counts, "min": low, "mean": mean, "max": high, "sparkline": bars}


class _Others:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, value: Any, column: int) -> None:
        text = str(list(value) if isinstance(value, tuple) else value)
        self.counts[text if text in self.counts or len(self.counts) < _DISTINCT_VALUES else _OTHERS] += 1

    def row(self) -> Row:
        return {"count": self.counts.total(), "counts": dict(self.counts.most_common())}


def sparkline(values: Sequence[float | None]) -> str:
    """A space where there is no value, and `!` where it is not finite."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)

    def bar(value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return " " if value is None else "!"
        # Halved, so that the width of float64's whole range is finite.
        return BARS[round((value / 2 - low / 2) / (high / 2 - low / 2 or 1) * (len(BARS) - 1))]

    return "".join(map(bar, values)).rstrip()


def statistics(
    subjects: Iterable[tuple[Event, RecordedTensor | None]], fields: Mapping[str, Field], by: str, steps: Sequence[int]
) -> list[Row]:
    """One row for each group and field. The outputs of one path are kept apart, as they mean different things."""
    if by not in GROUPINGS:
        raise TraceError(f"cannot group by {by!r}: choose from {', '.join(GROUPINGS)}")
    width = max(1, min(len(steps), _SPARKLINE_WIDTH))
    columns = {step: position * width // len(steps) for position, step in enumerate(steps)}
    groups: dict[tuple[Any, int | None, str], _Numbers | _Others] = {}
    for event, tensor in subjects:
        group = "all" if by == "all" else (event.place and event.place.short) if by == "place" else getattr(event, by)
        slot = tensor.slot if tensor is not None and by == "path" else None
        for name, field in fields.items():
            if (value := field.read(event, tensor)) is None:
                continue
            if (group, slot, name) not in groups:
                groups[group, slot, name] = _Numbers(width) if field.is_number else _Others()
            folded, column = groups[group, slot, name], columns.get(event.step, 0)
            if not is_missing(value):
                folded.add(value, column)
            if isinstance(folded, _Numbers) and tensor is not None and tensor.nan_count:
                folded.spoiled[column] += 1
    return [
        {by: group, **({"slot": slot} if by == "path" else {}), "field": name, **folded.row()}
        for (group, slot, name), folded in groups.items()
    ]


def profile(queries: Iterable[tuple[Part, str]], by: Sequence[str]) -> list[Row]:
    """Seconds in the operations that each part's SQL picks, slowest group first."""
    for name in by:
        if name not in ("module", "op", "phase", "path", "rank"):
            raise TraceError(f"cannot group time by {name!r}: choose from module, op, phase, path, rank")
    seconds: dict[tuple[Any, ...], float] = defaultdict(float)
    calls: Counter[tuple[Any, ...]] = Counter()
    for part, where in queries:
        query = (
            f"SELECT site, count(*), total(duration) FROM events e WHERE {where} AND duration NOT NULL GROUP BY site"
        )
        for site, count, nanoseconds in part.stream(query):
            key = tuple(getattr(part.site(site), name) for name in by)
            seconds[key] += nanoseconds / 1e9
            calls[key] += count
    whole = sum(seconds.values()) or 1.0
    return [
        dict(zip(by, key, strict=True), calls=calls[key], seconds=spent, each=spent / calls[key], share=spent / whole)
        for key, spent in sorted(seconds.items(), key=lambda item: -item[1])
    ]
