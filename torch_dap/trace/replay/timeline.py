"""Moving through one part: by operation, to an address, or to the next stop in either direction."""

import bisect
import re
from collections.abc import Sequence

from ..errors import TraceError
from ..events import Event, event_at
from ..part import Part
from ..queries.selection import among
from .breakpoints import Breakpoint

# Short steps are searched together, at least this many events at a time.
_BLOCK = 5000
_ADDRESS = re.compile(r"(\d{1,15}):(\d{1,15})(?:@(.+))?")


class Timeline:
    def __init__(self, part: Part) -> None:
        self.part = part
        self._sites = [site for site in part.sites() if site.kind in ("operation", "harm")]
        self._steppable = among(self._sites)
        self.first, self.last = part.extent()
        self._starts = [self.first]
        for step in part.steps:
            if step.first >= self._starts[-1] + _BLOCK:
                self._starts.append(step.first)
        self.event = self._nearest(self.first - 1, True, self._steppable) or self.load(self.first)

    def load(self, number: int) -> Event:
        event = event_at(self.part, number)
        if event is None:
            raise TraceError("that operation is no longer in the trace")
        return event

    def beside(self, forward: bool) -> Event | None:
        return self._nearest(self.event.id, forward, self._steppable)

    def end(self, forward: bool) -> Event:
        return self._nearest(self.last + 1 if forward else self.first - 1, not forward, self._steppable) or self.event

    def outside(self) -> Event | None:
        """The next operation that the current function does not run."""
        origin = self.event.site.origin
        caller = None if origin is None else self.part.frame(origin)[1]
        if caller is None:
            return self.beside(True)
        others = [site for site in self._sites if caller not in self.part.frame_ids(site.origin)[:-1]]
        return self._nearest(self.event.id, True, among(others))

    def at_address(self, address: str) -> Event:
        match = _ADDRESS.fullmatch(address.strip("'\" "))
        if match is None:
            raise TraceError(f"{address!r} is not an address, such as 2:9")
        query = "SELECT id, site FROM steps s JOIN events e ON id BETWEEN first AND last WHERE s.step = ?1"
        for number, site in self.part.fetch(f"{query} AND e.step = ?1 AND number = ?2", int(match[1]), int(match[2])):
            if self.part.site(site).thread == match[3]:
                return self.load(number)
        raise TraceError(f"no operation was recorded at {address}")

    def next_stop(
        self, breakpoints: Sequence[Breakpoint], forward: bool, position: int
    ) -> tuple[Event, list[Breakpoint]] | None:
        """The nearest event beyond `position` at which any breakpoint stops, and all that stop there."""
        here = max(0, bisect.bisect_right(self._starts, position) - 1)
        ends = [*self._starts[1:], self.last + 1]
        for block in range(here, len(ends)) if forward else range(here, -1, -1):
            stops: dict[int, list[Breakpoint]] = {}
            for breakpoint in breakpoints:
                for number in breakpoint.stops(self.part, self._starts[block], ends[block] - 1):
                    if number > position if forward else number < position:
                        stops.setdefault(number, []).append(breakpoint)
                        if forward:
                            break
            if stops:
                number = min(stops) if forward else max(stops)
                return self.load(number), stops[number]
        return None

    def _nearest(self, position: int, forward: bool, where: str) -> Event | None:
        beyond, order = (">", "ASC") if forward else ("<", "DESC")
        rows = self.part.fetch(
            f"SELECT id FROM events e WHERE id {beyond} ? AND {where} ORDER BY id {order} LIMIT 1", position
        )
        return self.load(rows[0][0]) if rows else None
