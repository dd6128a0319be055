"""Recorded events and their tensors, as Python objects."""

import itertools
import json
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..conditions.dtypes import short_name
from ..tensors.notation import nonfinite_counts, number
from .errors import TraceError
from .folder import require_inside, value_path
from .part import Part
from .schema import KEPT, NEW_INF, NEW_NAN, PARAMETER, Measures
from .sites import Frame

if TYPE_CHECKING:
    from torch import Tensor

_EVENT_COLUMNS = "e.id, e.step, e.number, e.site, e.started, e.duration, e.amount, e.inputs"
_TENSOR_COLUMNS = "t.slot, t.layout, t.flags, t.producer, " + ", ".join(f"t.{name}" for name in Measures._fields)
_EVENT_WIDTH = _EVENT_COLUMNS.count(",") + 1
OUTPUTS = "events e LEFT JOIN tensors t ON t.event = e.id AND t.slot >= 0"


class RecordedTensor:
    """What was noted of one tensor. A statistic that has no value is NaN, as in a condition."""

    def __init__(self, part: Part, event: int, step: int, row: Sequence[Any]) -> None:
        self._part, self._step = part, step
        self.key: tuple[int, int] = (event, int(row[0]))
        self.slot = self.key[1]
        self.dtype, self.shape, self.device, self.param = layout = part.layout(row[1])
        self.ndim, self.numel = len(layout.shape), layout.numel
        self.new_nan, self.new_inf = bool(row[2] & NEW_NAN), bool(row[2] & NEW_INF)
        self.kept, self.is_parameter = bool(row[2] & KEPT), bool(row[2] & PARAMETER)
        self._producer = event if self.slot >= 0 else row[3]
        self.measured = row[4] is not None
        self.nan_count, self.posinf_count, self.neginf_count = (int(count or 0) for count in row[4:7])
        self.min, self.max, self.absmin, self.mean, self.std, self.rms, self.norm, self.zeros, self.fingerprint = (
            math.nan if value is None else float(value) for value in row[7:16]
        )
        self.inf_count = self.posinf_count + self.neginf_count
        self.absmax = max(abs(self.min), abs(self.max))

    @property
    def nonfinite(self) -> bool:
        return bool(self.nan_count or self.inf_count)

    @property
    def producer(self) -> "Event | None":
        """The last recorded operation that wrote it. None when it came from outside, or that step was dropped."""
        return None if self._producer is None else event_at(self._part, self._producer)

    def load(self) -> "Tensor":
        """Its values, on the CPU. Raises TraceError when they were not kept."""
        if not self.kept:
            raise TraceError("the values of this tensor were not kept: record with --record-values CONDITION")
        path = value_path(self._part.folder, self._part.name, self._step, *self.key)
        require_inside(self._part.folder, path)
        if not path.exists():
            raise TraceError(f"{self._part.folder} is damaged: {path} is missing")
        if (size := path.stat().st_size) > self._part.memory_limit // 2:
            raise TraceError(f"loading {path} takes {2 * size} bytes, which is over the memory limit")
        from .values import read_value  # It imports torch, which no other query needs.

        return read_value(path, self.dtype.startswith("complex"))

    @property
    def type_and_shape(self) -> str:
        return f"{short_name(self.dtype)}[{','.join('?' if size is None else str(size) for size in self.shape)}]"

    def __str__(self) -> str:
        """`f32[8,4] NaN×1 -301.2…412.6`"""
        words = [self.type_and_shape, *nonfinite_counts(self)]
        if not self.measured:
            words.append("no values")
        elif not math.isnan(self.mean):
            only = f"{'all ' * (self.numel > 1)}{number(self.min)}"
            words.append(only if self.min == self.max else f"{number(self.min)}…{number(self.max)}")
        return " ".join(words)

    def __repr__(self) -> str:
        return f"<RecordedTensor {self}>"


class Event:
    """An operation; or a gradient after `backward`, a parameter after an update, or harm."""

    def __init__(self, part: Part, rows: Sequence[Sequence[Any]]) -> None:
        identity, step, count, site, started, duration, amount, self._inputs = rows[0][:_EVENT_WIDTH]
        self.part, self.site = part, part.site(site)
        self.id, self.step = int(identity), int(step)
        self.kind, self.path, self.rank = self.site.kind, self.site.path, self.site.rank
        self.op, self.phase, self.module, self.param = self.site.op, self.site.phase, self.site.module, self.site.param
        self.address = address_of(self.step, count, self.site.thread)
        self.started = started / 1e6
        self.duration = math.nan if duration is None else duration / 1e9
        self.amount = math.nan if amount is None else float(amount)
        tensors = (row[_EVENT_WIDTH:] for row in rows if row[_EVENT_WIDTH] is not None)
        self.outputs = [RecordedTensor(part, self.id, self.step, row) for row in tensors]

    @property
    def place(self) -> Frame | None:
        """The user's line. In backward, the forward line that made the autograd node."""
        return self.part.place(self.site.origin)

    @property
    def at(self) -> Frame | None:
        """The user's line that was running."""
        return self.part.place(self.site.at)

    @property
    def order(self) -> tuple[int, bool, float]:
        """Sorts causes first across processes. Clocks differ between machines, so received harm is put last."""
        received = self.kind == "harm" and bool(self.part.harm_at(self.id).get("received"))
        return self.step, received, self.part.began + self.started

    @property
    def code(self) -> str:
        return self.part.code(self.place)

    @property
    def stack(self) -> tuple[Frame, ...]:
        """Outermost first."""
        return self.part.stack(self.site.stack)

    @property
    def input_keys(self) -> list[tuple[int, int]]:
        with self.part.reading():
            return [(self.id - int(back), int(slot)) for back, slot in json.loads(self._inputs)]

    @property
    def inputs(self) -> list[RecordedTensor]:
        """The tensors among its arguments, in order, as they were before it ran."""
        found = (tensor_at(self.part, self.step, key) for key in self.input_keys)
        return [tensor for tensor in found if tensor is not None]

    def __str__(self) -> str:
        place = self.place
        return " ".join(filter(None, [self.address or f"step {self.step}", self.path, place and place.short]))

    def __repr__(self) -> str:
        return f"<Event {self}>"


def address_of(step: int, count: int | None, thread: str | None) -> str | None:
    if count is None:
        return None
    return f"{step}:{count}@{thread}" if thread else f"{step}:{count}"


def read_events(part: Part, where: str = "1") -> Iterator[Event]:
    """In the order they happened. `where` is SQL of ours, made of names and numbers."""
    rows = part.stream(f"SELECT {_EVENT_COLUMNS}, {_TENSOR_COLUMNS} FROM {OUTPUTS} WHERE {where} ORDER BY e.id, t.slot")
    with part.reading():
        for _, group in itertools.groupby(rows, operator.itemgetter(0)):
            yield Event(part, list(group))


def event_at(part: Part, event: int) -> Event | None:
    rows = part.fetch(
        f"SELECT {_EVENT_COLUMNS}, {_TENSOR_COLUMNS} FROM {OUTPUTS} WHERE e.id = ? ORDER BY t.slot", event
    )
    with part.reading():
        return Event(part, rows) if rows else None


def tensor_at(part: Part, step: int, key: tuple[int, int]) -> RecordedTensor | None:
    rows = part.fetch(f"SELECT {_TENSOR_COLUMNS} FROM tensors t WHERE event = ? AND slot = ?", *key)
    with part.reading():
        return RecordedTensor(part, key[0], step, rows[0]) if rows else None
