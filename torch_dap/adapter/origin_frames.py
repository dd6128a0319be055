"""The ids of the frames that show where a value began. They ended long ago, so debugpy knows nothing of them."""

import itertools
from dataclasses import dataclass

from .framing import Json
from .peer import RequestError

# debugpy counts its own ids up from 1.
_FIRST_ID = 2**30


@dataclass(frozen=True)
class OriginFrame:
    live_frame_id: int
    holds_operands: bool


class OriginFrames:
    def __init__(self) -> None:
        self._numbers = itertools.count(_FIRST_ID)
        self._ids: dict[tuple[int, int], int] = {}
        self._frames: dict[int, OriginFrame] = {}

    def id_for(self, position: int, frame: OriginFrame) -> int:
        """The same for each page of one stop's stack."""
        key = (frame.live_frame_id, position)
        if key not in self._ids:
            self._ids[key] = next(self._numbers)
        self._frames[self._ids[key]] = frame
        return self._ids[key]

    def get(self, frame_id: int) -> OriginFrame | None:
        return self._frames.get(frame_id)

    def redirect(self, arguments: Json) -> None:
        """Points a request in one of these frames at the stop's top frame, unless its answer would mislead."""
        frame_id = arguments.get("frameId")
        if isinstance(frame_id, int) and frame_id in self._frames:
            if not str(arguments.get("expression", ".")).lstrip().startswith((".", "__operation__")):
                raise RequestError("This frame has ended, and its variables with it. Select a frame above the origin.")
            arguments["frameId"] = self._frames[frame_id].live_frame_id

    def clear(self) -> None:
        self._ids.clear()
        self._frames.clear()
