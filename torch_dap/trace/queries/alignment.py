"""Pairs the events of two runs, getting past those that only one of them has.

Events pair first by their whole stack, then by their line, then by operation and module alone. Lines are compared by
their text, so it does not matter that the script was moved or edited elsewhere.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator

from ..events import Event
from ..sites import Frame, file_name

Pair = tuple[Event | None, Event | None]

_LEVELS = 3


class Aligner:
    def __init__(self, window: int) -> None:
        """It looks at most `window` events ahead on each side."""
        self._window = window
        self._keys: dict[tuple[int, int], tuple[int, ...]] = {}
        self._numbers: dict[Hashable, int] = {}

    def pairs(self, left: Iterable[Event], right: Iterable[Event], level: int = 0) -> Iterator[Pair]:
        if level == _LEVELS:
            yield from ((event, None) for event in left)
            yield from ((None, event) for event in right)
            return
        sides = _Ahead(left), _Ahead(right)
        while (first := sides[0].peek(0)) and (second := sides[1].peek(0)):
            if self._key(first)[level] == self._key(second)[level]:
                yield sides[0].take(1)[0], sides[1].take(1)[0]
            else:
                skip_left, skip_right = self._nearest_match(sides, level)
                yield from self.pairs(sides[0].take(skip_left), sides[1].take(skip_right), level + 1)
        yield from self.pairs(sides[0].rest(), sides[1].rest(), _LEVELS)

    def _nearest_match(self, sides: tuple["_Ahead", "_Ahead"], level: int) -> tuple[int, int]:
        """How many events to skip on each side, as few as can be in all, to reach two that pair."""
        best = (self._window, self._window)
        seen: tuple[dict[int, int], dict[int, int]] = ({}, {})
        for distance in range(self._window):
            events = [side.peek(distance) for side in sides]
            if distance >= sum(best) or not any(events):
                break
            for side, event in enumerate(events):
                if event is not None:
                    key = self._key(event)[level]
                    seen[side].setdefault(key, distance)
                    if key in seen[1 - side]:
                        best = min(best, (seen[0][key], seen[1][key]), key=sum)
        return best

    def _key(self, event: Event) -> tuple[int, ...]:
        site = (id(event.part), event.site.id)
        if site not in self._keys:

            def text(frame: Frame | None) -> Hashable:
                return frame and (event.part.code(frame) or (file_name(frame.file), frame.function))

            what = (event.kind, event.op, event.phase, event.module, event.param)
            keys = ((what, *map(text, event.stack)), (what, text(event.place)), what)
            self._keys[site] = tuple(self._numbers.setdefault(key, len(self._numbers)) for key in keys)
        return self._keys[site]


class _Ahead:
    def __init__(self, events: Iterable[Event]) -> None:
        self._events = iter(events)
        self._waiting: deque[Event] = deque()

    def peek(self, distance: int) -> Event | None:
        self._waiting.extend(itertools.islice(self._events, max(0, distance + 1 - len(self._waiting))))
        return self._waiting[distance] if distance < len(self._waiting) else None

    def take(self, count: int) -> list[Event]:
        return [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]

    def rest(self) -> Iterator[Event]:
        return itertools.chain(self._waiting, self._events)
