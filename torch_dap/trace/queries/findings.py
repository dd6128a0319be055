"""Hits in the form that a live run writes, made from recorded events."""

from collections.abc import Iterable
from typing import Any

from ...conditions import Condition
from ...tensors.notation import number
from ..events import Event
from ..sites import Frame

Hit = dict[str, Any]


class Findings(list[Hit]):
    """Hits, causes first. `notes` says what the search could not see."""

    def __init__(self, hits: Iterable[Hit] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(hits)
        self.notes = list(notes)


def hit_at(event: Event, condition: str, message: str) -> Hit:
    origin = None
    if event.kind == "operation" and event.place is not None:
        words = {"op": event.op, "phase": event.phase, "module": event.module, "address": event.address}
        origin = {**(place_json(event.place) or {}), **words}
    return {
        "condition": condition,
        "message": message,
        "step": event.step,
        "rank": event.rank,
        "at": place_json(event.at),
        "origin": origin,
        "path": event.path,
        "param": event.param,
    }


def hit_for(event: Event, condition: Condition, slot: int | None) -> Hit:
    """The hit of a condition that holds for one of the event's outputs."""
    if event.kind == "harm":
        return {**event.part.harm_at(event.id), "condition": condition.text}
    subject = next((tensor for tensor in event.outputs if tensor.slot == slot), None)
    lines = [f"{condition.text} holds for {headline(event)}"]
    lines += (
        operand_lines(event, slot)
        if event.kind == "operation"
        else [f"  {event.kind} {number(event.amount)}  {subject}"]
    )
    counts = {"nan_count": subject.nan_count, "inf_count": subject.inf_count} if subject else {}
    return {**hit_at(event, condition.text, "\n".join(lines)), "slot": slot, **counts}


def headline(event: Event) -> str:
    """`exp at train.py:14 in encoder (step 2, address 2:9)`"""
    what = {"grad_norm": f"the gradient of {event.param}", "change": f"the parameter {event.param}"}.get(event.kind)
    words = [what or f"{'the backward ' * (event.phase == 'backward')}{event.op}"]
    if (place := event.place or event.at) is not None:
        words.append(f"at {place.short}")
    if event.module and not what:
        words.append(f"in {event.module}")
    return " ".join(words) + f" (step {event.step}{f', address {event.address}' if event.address else ''})"


def operand_lines(event: Event, slot: int | None = None) -> list[str]:
    """The first few operands, with the output in `slot` whichever it is."""
    outputs = [tensor for position, tensor in enumerate(event.outputs) if position < 4 or tensor.slot == slot]
    return [
        *([f"  {event.code}"] if event.code else []),
        *(f"  input  {tensor}" for tensor in event.inputs[:4]),
        *(f"  output {tensor}" for tensor in outputs),
    ]


def place_json(frame: Frame | None) -> dict[str, Any] | None:
    return None if frame is None else {"file": frame.file, "line": frame.line}


def spans(numbers: Iterable[int], most: int = 6) -> str:
    """`0-3, 7, 9-10`"""
    runs: list[list[int]] = []
    for each in numbers:
        if runs and runs[-1][1] == each - 1:
            runs[-1][1] = each
        else:
            runs.append([each, each])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 1], "…", texts[-1]])
