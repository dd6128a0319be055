"""Gives each place in the running program its row in `sites`, with the frames and source files that it needs."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...engine.hits import Hit
from ...engine.scope import Scope
from ...engine.stacks import Author, Place, Stack
from ..sites import SiteKey
from .writer import PartWriter

if TYPE_CHECKING:
    from ...engine.operation import Operation


class Places:
    def __init__(self, writer: PartWriter, scope: Callable[[], Scope]) -> None:
        self._writer, self._scope = writer, scope
        # The key of our entries in the memos of stacks, which outlive us.
        self._token = object()

    def of_operation(self, operation: "Operation") -> tuple[int, str | None]:
        """Its site, and its thread's name. The rank and that name are slow to ask for, and stay put at one place."""
        scope, state, live = self._scope(), operation.state, operation.live_site
        shown = live if operation.node is None else operation.site
        key = (operation.name, operation.phase, shown.module, live.stack, scope, state.serial, state.ident)
        memo = shown.stack.memo.get(self._token) or shown.stack.memo.setdefault(self._token, {})
        found: tuple[int, str | None] | None = memo.get(key)
        if found is None:
            stack, running, thread = operation.stack, operation.live_stack, operation.thread_name
            innermost, origin = self._frames(stack.places, scope.blame(stack))
            at = self._frames(running.places, scope.blame(running))[1]
            words = (operation.name, operation.phase, operation.module, None, operation.rank, thread)
            site = self._writer.site(SiteKey("operation", *words, operation.ignored, innermost, origin, at))
            found = memo[key] = (site, thread)
        return found

    def of_parameters(self, kind: str, parameters: Sequence[Any]) -> list[int]:
        at = self._running(parameters[0].at) if parameters else None
        return [
            self._writer.site(
                SiteKey(kind, None, each.phase, each.module, each.param, each.rank, None, False, at, at, at)
            )
            for each in parameters
        ]

    def of_hit(self, kind: str, hit: Hit) -> int:
        origin = hit.origin
        stack, place = self._frames(origin.stack, origin.place) if origin else (None, None)
        op, phase, module = (origin.op, origin.phase, origin.module) if origin else (None, None, None)
        at = self._running(hit.at, hit.frame)
        return self._writer.site(SiteKey(kind, op, phase, module, hit.param, hit.rank, None, False, stack, place, at))

    def _running(self, place: Place | None, frame: Any = None) -> int | None:
        return self._frames(Stack.of(frame or sys._getframe()).places, place)[1]

    def _frames(self, places: Sequence[Place], shown: Place | None) -> tuple[int | None, int | None]:
        """The ids of the innermost frame, and of the one that is shown."""
        if shown is not None and shown not in places:
            places = (shown,)
        ids = self._writer.frames([(place.file, place.line, place.function) for place in reversed(places)])[::-1]
        for place in places:
            if place.author is Author.USER:
                self._writer.keep_source(place.file)
        return ids[0] if ids else None, None if shown is None else ids[list(places).index(shown)]
