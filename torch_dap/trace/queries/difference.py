"""`diff`: the first event at which two parts disagree."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import TraceError
from ..events import Event, RecordedTensor, read_events
from ..part import Part, Step
from ..sites import Site
from .alignment import Aligner
from .findings import Hit, headline, hit_at, place_json
from .selection import Selection, among, step_range

# Sums of the same float32 values can differ by this much when they are taken in another order.
_SUMMING_ERROR = 3e-6
# A fingerprint moves by about the norm of what changed; this many times that is beyond chance.
_FINGERPRINT_SPREAD = 3
# What an event in the aligner's window takes in memory, with room to spare.
_EVENT_BYTES = 16_000


@dataclass(frozen=True)
class Tolerance:
    """`rtol` is relative to the size of the whole tensor, since single elements are not kept."""

    rtol: float = 1e-5
    atol: float = 1e-8

    def __post_init__(self) -> None:
        if not (0 <= self.rtol < math.inf and 0 <= self.atol < math.inf):
            raise TraceError(f"a tolerance must be zero or more, not rtol={self.rtol}, atol={self.atol}")

    def disagreement(self, a: RecordedTensor, b: RecordedTensor) -> str | None:
        """The first thing in which two tensors differ, in words."""
        if a.shape != b.shape:
            return f"shape {list(a.shape)} against {list(b.shape)}"
        if not (a.measured and b.measured):
            return None
        for name in ("nan_count", "posinf_count", "neginf_count"):
            if getattr(a, name) != getattr(b, name):
                return f"{name} {getattr(a, name)} against {getattr(b, name)}"
        whole_numbers = not any("float" in dtype or "complex" in dtype for dtype in (a.dtype, b.dtype))
        rtol, atol = (0.0, 0.0) if whole_numbers else (self.rtol, self.atol)
        of_sums = max(rtol, _SUMMING_ERROR) if self.rtol or self.atol else 0.0
        rms, norm = (size if size == size else 0.0 for size in (max(a.rms, b.rms), max(a.norm, b.norm)))
        largest = max((size for size in (a.absmax, b.absmax) if math.isfinite(size)), default=rms)
        limits = {"max": rtol * largest, "min": rtol * largest, "mean": of_sums * rms, "rms": of_sums * rms}
        for name, limit in limits.items():
            if abs(getattr(a, name) - getattr(b, name)) > atol + limit:
                return f"{name} {getattr(a, name):.9g} against {getattr(b, name):.9g}"
        if abs(a.fingerprint - b.fingerprint) > _FINGERPRINT_SPREAD * (atol * math.sqrt(a.numel) + of_sums * norm):
            return "the statistics agree, but not the fingerprints: the values are in another order, or a few differ"
        return None


class Comparison:
    """Two parts, step by step. `alone` counts the operations that only one side has, up to the difference."""

    def __init__(self, parts: tuple[Part, Part], labels: tuple[str, str], tolerance: Tolerance) -> None:
        self._parts, self._labels, self._tolerance = parts, labels, tolerance
        self._aligner = Aligner(window=max(100, parts[0].memory_limit // _EVENT_BYTES))
        self._unpaired: tuple[set[int], set[int]] = (set(), set())
        self.compared = 0
        self.alone: Counter[str] = Counter()

    def first_difference(self, selection: Selection, last_step: int, advance: Callable[[int], None]) -> Hit | None:
        chosen = step_range(selection.step, last_step)
        others = {step.number: step for step in self._parts[1].steps}
        sites = [selection.sites(part) for part in self._parts]
        for step in self._parts[0].steps:
            if step.number in chosen and step.number in others:
                found = []
                steps = (step, others[step.number])
                # Threads interleave differently in each run, so each is followed alone.
                for thread in _threads(self._parts[0], step):
                    own = [[s for s in each if s.thread == thread and s.kind != "harm"] for each in sites]
                    left, right = map(_events, self._parts, steps, own)
                    found += self._compare(left, right, selection)
                if found:
                    return min(found, key=lambda entry: entry[0])[1]
            advance(step.last - step.first + 1)
        return None

    def _compare(self, left: Iterator[Event], right: Iterator[Event], selection: Selection) -> list[tuple[int, Hit]]:
        for unpaired in self._unpaired:
            unpaired.clear()
        for a, b in self._aligner.pairs(left, right):
            if a is None or b is None:
                side, event = (0, a) if b is None else (1, b)
                if event is not None and event.kind == "operation":
                    self._unpaired[side].add(event.id)
                    self.alone[self._labels[side]] += 1
                continue
            self.compared += 1
            for first, second in zip(selection.outputs(a), selection.outputs(b), strict=False):
                if why := self._tolerance.disagreement(first, second):
                    return [(a.id, self._hit((a, b), (first, second), why))]
        return []

    def _hit(self, events: tuple[Event, Event], outputs: tuple[RecordedTensor, RecordedTensor], why: str) -> Hit:
        lines = [f"First difference: {headline(events[0])}", *([f"  {events[0].code}"] if events[0].code else [])]
        lines += [f"  {why}", *(f"  {label}: {tensor}" for label, tensor in zip(self._labels, outputs, strict=True))]
        blamed, side = events[0], 0
        inputs = zip(events[0].inputs, events[1].inputs, strict=False)
        differing = next((pair for pair in inputs if self._tolerance.disagreement(*pair)), None)
        if differing is None:
            lines.append("  Its tensor inputs agree." if events[0].input_keys else "  It has no tensor inputs.")
        elif (extra := self._extra_cause(differing)) is not None:
            side, blamed = extra
            lines[0] = lines[0].replace("First difference:", "It shows in")
            lines[:0] = [f"First difference: {headline(blamed)}, which only {self._labels[side]} runs"]
            lines[1:1] = [f"  {blamed.code}"] if blamed.code else []
        else:
            lines.append(f"  An input differs already ({differing[0]} against {differing[1]}), and no compared")
            lines.append("  operation made it so: look at the data, a checkpoint, or code outside the scope.")
        other = hit_at(events[1 - side], "diff", "")
        return {
            **hit_at(blamed, "diff", "\n".join(lines)),
            "at": place_json(events[side].at),
            "slot": outputs[0].slot,
            "difference": why,
            "side": self._labels[side],
            "other": {"side": self._labels[1 - side], "rank": other["rank"], "origin": other["origin"]},
        }

    def _extra_cause(self, differing: tuple[RecordedTensor, RecordedTensor]) -> tuple[int, Event] | None:
        """An operation that one side has alone is the difference when it changes what a shared one is given."""
        for side in (1, 0):
            blamed, tensor = None, differing[side]
            while (producer := tensor.producer) is not None and producer.id in self._unpaired[side]:
                if blamed is not None and producer.id >= blamed.id:
                    break
                blamed = producer
                inputs = producer.inputs
                if not inputs or any(not self._tolerance.disagreement(each, differing[1 - side]) for each in inputs):
                    break
                tensor = inputs[0]
            if blamed is not None:
                return side, blamed
        return None


def _within(step: Step) -> str:
    return f"e.id BETWEEN {step.first:d} AND {step.last:d} AND e.step = {step.number:d}"


def _threads(part: Part, step: Step) -> set[str | None]:
    return {
        part.site(site).thread for (site,) in part.fetch(f"SELECT DISTINCT site FROM events e WHERE {_within(step)}")
    }


def _events(part: Part, step: Step, sites: list[Site]) -> Iterator[Event]:
    return itertools.filterfalse(_unpacks_a_batch, read_events(part, f"{_within(step)} AND {among(sites)}"))


def _unpacks_a_batch(event: Event) -> bool:
    """Workers' batches arrive in another order in each run. They are compared where they are used."""
    return event.address is None and any(frame.function == "rebuild_tensor" for frame in event.stack[-3:])
