"""What stops a replay. Each kind lists the events in a stretch at which it stops, the same in both directions."""

import itertools
from collections.abc import Collection, Iterator

from ...conditions import Condition
from ..events import Event
from ..part import Part
from ..queries.matching import Matcher
from ..queries.selection import among
from ..sites import Site

_LAYOUT_WORDS = frozenset({"shape", "ndim", "dtype", "device"})
_ids = itertools.count(1)


class Breakpoint:
    """A condition, a line, or a condition on what a line computes. `files` are the line's recorded paths."""

    def __init__(self, reason: str, condition: Condition | None, files: Collection[str] = (), line: int = 0) -> None:
        self.id = next(_ids)
        self.reason, self.condition = reason, condition
        self._files, self.line = files, line
        self._matcher = Matcher([condition] if condition else [], on_a_line=bool(line))
        self._sites: dict[str, list[Site]] = {}
        self._firsts: dict[str, list[int]] = {}

    @property
    def undecided(self) -> list[str]:
        return self._matcher.undecided

    def sites(self, part: Part) -> list[Site]:
        if part.name not in self._sites:
            sites = [site for site in part.sites() if not self.line or self._frame_on_line(part, site) is not None]
            self._sites[part.name] = self._matcher.sites(part, sites) if self.condition else sites
        return self._sites[part.name]

    def stops(self, part: Part, first: int, last: int) -> Iterator[int]:
        """In ascending order. `first` is the start of a step."""
        where = f"e.id BETWEEN {first:d} AND {last:d} AND {among(self.sites(part))}"
        if self.condition is None:
            return (start for start, _ in self._visits(part, where))
        if self.condition.event == "harm" or self.condition.needs_birth:
            return (number for number in self._once_for_each_line(part) if first <= number <= last)
        found = (match.event for match in self._matcher.matches(part, where))
        if self.line and self.condition.words & _LAYOUT_WORDS:
            forward = [s for s in part.sites() if s.phase != "backward" and self._frame_on_line(part, s) is not None]
            results = {
                end for _, end in self._visits(part, f"e.id BETWEEN {first:d} AND {last:d} AND {among(forward)}")
            }
            return (number for number in found if number in results)
        return found

    def slot_at(self, event: Event) -> int | None:
        return next((match.slots[0] for match in self._matcher.matches(event.part, f"e.id = {event.id:d}")), None)

    def _frame_on_line(self, part: Part, site: Site) -> int | None:
        """A condition follows a line into its backward; a plain breakpoint stops only where the line is running."""
        if self.condition is None and site.kind != "operation":
            return None
        stacks = [site.at if site.phase == "backward" else site.stack]
        if self.condition is not None:
            stacks = [site.stack, site.at]
        for number in itertools.chain.from_iterable(map(part.frame_ids, stacks)):
            frame = part.frame(number)[0]
            if frame.line == self.line and frame.file in self._files:
                return number
        return None

    def _visits(self, part: Part, where: str) -> Iterator[tuple[int, int]]:
        """The first and last operation of each time that the line ran."""
        frames: dict[int, int | None] = {}
        start = end = 0
        opening: tuple[int, int | None, int] | None = None
        for number, step, site in part.stream(f"SELECT id, step, site FROM events e WHERE {where} ORDER BY id"):
            if site not in frames:
                frames[site] = self._frame_on_line(part, part.site(site))
            # A loop of one line shows only in that the line's own first operation comes again.
            again = opening == (step, frames[site], site) and part.site(site).origin == frames[site]
            if opening is None or opening[:2] != (step, frames[site]) or number != end + 1 or again:
                if opening is not None:
                    yield start, end
                start, opening = number, (step, frames[site], site)
            end = number
        if opening is not None:
            yield start, end

    def _once_for_each_line(self, part: Part) -> list[int]:
        if part.name not in self._firsts:
            firsts: dict[object, int] = {}
            for match in self._matcher.matches(part, among(self.sites(part))):
                place = part.place(match.site.origin)
                firsts.setdefault(place and place[:2], match.event)
            self._firsts[part.name] = list(firsts.values())
        return self._firsts[part.name]
