"""Choosing events by path, name, stack, step, rank and output slot."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import TraceError
from ..events import Event, RecordedTensor, read_events
from ..part import Part
from ..sites import Site

Steps = int | slice | str | None


@dataclass(frozen=True)
class Selection:
    """Every test that is given must pass. `name` and `stack` are substrings, or patterns with `regex`."""

    paths: Sequence[str] = ()
    name: str | None = None
    stack: str | None = None
    regex: bool = False
    ignore_case: bool = False
    step: Steps = None
    rank: int | None = None
    slot: int | None = None

    def __post_init__(self) -> None:
        step_range(self.step, 0)
        self._finder(self.name)
        self._finder(self.stack)

    def sites(self, part: Part) -> list[Site]:
        named, called = self._finder(self.name), self._finder(self.stack)
        return [
            site
            for site in part.sites()
            if self.rank in (None, site.rank)
            and (not self.paths or any(path_matches(site.path, glob, self.ignore_case) for glob in self.paths))
            and (self.name is None or any(map(named, _names(site))))
            and (self.stack is None or any(called(f"{frame}: {part.code(frame)}") for frame in part.stack(site.stack)))
        ]

    def where(self, part: Part, last_step: int, sites: Sequence[Site] | None = None) -> str:
        """SQL that picks the part's rows from `events e`."""
        tests = [among(self.sites(part) if sites is None else sites)]
        if self.step is not None:
            chosen = step_range(self.step, last_step)
            steps = [step for step in part.steps if step.number in chosen]
            if not steps:
                return "0"
            tests += [
                f"e.id BETWEEN {min(step.first for step in steps):d} AND {max(step.last for step in steps):d}",
                f"e.step BETWEEN {steps[0].number:d} AND {steps[-1].number:d}",
                f"(e.step - {chosen.start:d}) % {chosen.step:d} = 0",
            ]
        return " AND ".join(tests)

    def events(self, part: Part, last_step: int) -> Iterator[Event]:
        return read_events(part, self.where(part, last_step))

    def outputs(self, event: Event) -> list[RecordedTensor]:
        return [tensor for tensor in event.outputs if self.slot in (None, tensor.slot)]

    def _finder(self, text: str | None) -> Callable[[str], object]:
        pattern = (text or "") if self.regex else re.escape(text or "")
        try:
            return re.compile(pattern, re.IGNORECASE if self.ignore_case else 0).search
        except re.error as error:
            raise TraceError(f"{text!r} is not a regular expression: {error}") from error


def among(sites: Iterable[Site]) -> str:
    """SQL that picks the rows of `events e` at these sites."""
    return f"+e.site IN ({','.join(f'{site.id:d}' for site in sites)})"


def step_range(steps: Steps, last_step: int) -> range:
    """One step or a Python slice of them. Negative numbers count from the end."""
    everything = range(last_step + 1)
    try:
        if isinstance(steps, str):
            bounds = [int(bound) if bound.strip() else None for bound in steps.split(":")]
            steps = slice(*bounds) if len(bounds) > 1 else int(steps)
        if isinstance(steps, int):
            steps = slice(steps, steps + 1 or None)
        chosen = everything if steps is None else everything[steps]
    except (ValueError, TypeError):
        raise TraceError(f"{steps!r} is not a step or a slice of steps, such as 5, 10:20 or -1") from None
    return chosen if chosen.step > 0 else chosen[::-1]


def path_matches(path: str, glob: str, ignore_case: bool = False) -> bool:
    """`*` stays within a segment, and `**` stands for any number of them."""
    if ignore_case:
        path, glob = path.lower(), glob.lower()
    names = path.split("/")
    reached = {0}
    for pattern in glob.strip("/").split("/"):
        if pattern == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], pattern)}
    return len(names) in reached


def _names(site: Site) -> list[str]:
    return [name for name in (site.path, site.op, site.module, site.param) if name is not None]
