"""Where conditions apply: the `scope` settings as users write them, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches

SCOPE_KEYS = {
    "roots": "Folders of your code. An operation is watched when a frame of its stack is under one.",
    "include": "Globs or substrings of file paths or dotted module names. A frame under the roots must match one.",
    "exclude": "Globs or substrings of file paths or dotted module names. No frame of the stack may match one.",
    "modules": "Globs of names from named_modules(). Only operations in those modules or their children are watched.",
    "excludeOps": "Globs of operation names that are not watched.",
    "steps": 'The steps to watch, as a Python slice such as "100:" or "0:50:10".',
}


class ScopeError(ValueError):
    """A scope setting that cannot be used."""


@dataclass(frozen=True)
class Steps:
    start: int = 0
    stop: int | None = None
    stride: int = 1

    @classmethod
    def parse(cls, written: object) -> "Steps":
        """From a slice, its text, or one step's number."""
        if isinstance(written, slice | range):
            written = ":".join(
                "" if part is None else str(part) for part in (written.start, written.stop, written.step)
            )
        parts = [part.strip() for part in str(written).split(":")]
        if len(parts) > 3 or parts == [""] or not all(part.isdecimal() for part in parts if part):
            raise ScopeError(f'steps must be a slice of step numbers, such as "100:" or "10:20", not {written!r}')
        if len(parts) == 1:
            return cls(int(parts[0]), int(parts[0]) + 1)
        start, stop, stride = (int(part) if part else None for part in [*parts, ""][:3])
        if stride == 0 or (stop is not None and stop <= (start or 0)):
            raise ScopeError(f"steps {written!r} holds no step")
        return cls(start or 0, stop, stride or 1)

    def __contains__(self, step: int) -> bool:
        return step >= self.start and (self.stop is None or step < self.stop) and (step - self.start) % self.stride == 0

    def __str__(self) -> str:
        text = f"{self.start}:{'' if self.stop is None else self.stop}"
        return text if self.stride == 1 else f"{text}:{self.stride}"


@dataclass(frozen=True)
class ScopeSettings:
    roots: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    exclude_ops: tuple[str, ...] = ()
    steps: Steps | None = None

    @classmethod
    def from_json(cls, written: object) -> "ScopeSettings":
        if not isinstance(written, Mapping):
            raise ScopeError(f"scope must be an object with any of the keys {', '.join(SCOPE_KEYS)}")
        for key in written:
            if key not in SCOPE_KEYS:
                nearest = get_close_matches(str(key), SCOPE_KEYS, n=1, cutoff=0)[0]
                raise ScopeError(f"scope has no key {key!r}; did you mean {nearest!r}?")
        steps = written.get("steps")
        return cls(
            roots=_texts(written, "roots"),
            include=_texts(written, "include"),
            exclude=_texts(written, "exclude"),
            modules=_texts(written, "modules"),
            exclude_ops=_texts(written, "excludeOps"),
            steps=None if steps is None else Steps.parse(steps),
        )

    def to_json(self) -> dict[str, list[str] | str]:
        """Only the keys that are set."""
        lists = (self.roots, self.include, self.exclude, self.modules, self.exclude_ops)
        written: dict[str, list[str] | str] = {
            key: list(texts) for key, texts in zip(SCOPE_KEYS, lists, strict=False) if texts
        }
        if self.steps is not None:
            written["steps"] = str(self.steps)
        return written


def _texts(written: Mapping[str, object], key: str) -> tuple[str, ...]:
    value = written.get(key, ())
    if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
        raise ScopeError(f"scope.{key} must be a list of strings, not {value!r}")
    return tuple(value)
