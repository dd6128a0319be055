"""What many events share: where in the program they happen, and the layouts of their tensors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_PATH_ROOTS = {"grad_norm": "gradient", "change": "parameter", "harm": "harm", "hit": "hit"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    @property
    def short(self) -> str:
        """`train.py:14`, whichever system recorded it."""
        return f"{file_name(self.file)}:{self.line}"


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]
    device: str
    param: str | None

    @property
    def numel(self) -> float:
        """NaN for a ragged tensor."""
        return math.prod(math.nan if size is None else size for size in self.shape)


@dataclass(frozen=True)
class SourceFile:
    path: str
    size: int | None
    modified: int | None
    source: str | None

    def line(self, number: int) -> str:
        return self._lines[number - 1].strip() if 0 < number <= len(self._lines) else ""

    @functools.cached_property
    def _lines(self) -> list[str]:
        return (self.source or "").split("\n")


@dataclass(frozen=True)
class SiteKey:
    """`kind` is the event of the conditions that are tested here. `stack`, `origin` and `at` are ids of frames."""

    kind: str
    op: str | None
    phase: str | None
    module: str | None
    param: str | None
    rank: int
    thread: str | None
    ignored: bool
    stack: int | None
    origin: int | None
    at: int | None


@dataclass(frozen=True)
class Site(SiteKey):
    id: int

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "Site":
        op, phase, module, param, thread = (None if text is None else str(text) for text in (*row[2:6], row[7]))
        stack, origin, at = (None if frame is None else int(frame) for frame in row[9:])
        return cls(str(row[1]), op, phase, module, param, int(row[6]), thread, bool(row[8]), stack, origin, at, row[0])

    @functools.cached_property
    def path(self) -> str:
        """`forward/blocks.0/attn/softmax`, or `gradient/blocks.0/attn/weight`."""
        root = _PATH_ROOTS.get(self.kind) or self.phase or "forward"
        if self.kind in ("grad_norm", "change"):
            return "/".join([root, *segments(self.param)])
        return "/".join(filter(None, [root, *segments(self.module), self.op]))


def segments(dotted: str | None) -> list[str]:
    """An index stays with the name before it: `blocks.0.attn` is `blocks.0` and `attn`."""
    found: list[str] = []
    for name in dotted.split(".") if dotted else ():
        if name.isdigit() and found and not found[-1].isdigit():
            found[-1] += f".{name}"
        else:
            found.append(name)
    return found


def file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]
