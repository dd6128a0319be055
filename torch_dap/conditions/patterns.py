"""The words whose `==`, `!=`, `in` and `not in` match a pattern rather than test equality."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import dtypes, globs, ops, shapes
from .errors import suggestion
from .words import PHASES

_ADDRESS = re.compile(r"([0-9]+)\s*:\s*([0-9]+)(@.+)?")
_DEVICE = re.compile(r"[a-z_][a-z_0-9]*(:[0-9]+)?")
DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "meta", "xla", "hpu", "mtia")


@dataclass(frozen=True)
class Matcher:
    read: Callable[[object], Any]
    """Turns what the user wrote into a pattern. Raises ValueError when it is not one."""
    matches: Callable[[Any, Any], bool]
    warning: Callable[[Any], str | None] = lambda pattern: None

    def matches_any(self, value: object, patterns: Iterable[object]) -> bool:
        return any(self.matches(value, pattern) for pattern in patterns)

    def matches_any_unread(self, value: object, written: Iterable[object]) -> bool:
        """For patterns that the condition computes as it runs."""
        return self.matches_any(value, map(self.read, written))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a name in quotes, not {value!r}")
    return value.strip()


def _optional_name(value: object) -> str | None:
    return None if value is None else _text(value)


def _name_matches(name: str | None, pattern: str | None) -> bool:
    return name is None if pattern is None else globs.matches(name, pattern)


def _dtype(value: object) -> str:
    name = dtypes.canonical(str(value))
    if name is None:
        raise ValueError(f"unknown dtype '{value}'" + suggestion(str(value).rpartition(".")[2], dtypes.SPELLINGS))
    return name


def _device(value: object) -> str:
    name = str(value).strip().lower()
    if not _DEVICE.fullmatch(name):
        raise ValueError(f"{value!r} is not a device; write one like 'cpu', 'cuda' or 'cuda:0'")
    return name


def _device_matches(device: str | None, pattern: str) -> bool:
    return device is not None and pattern in (device, device.partition(":")[0])


def _device_warning(pattern: str) -> str | None:
    kind = pattern.partition(":")[0]
    if kind in DEVICE_TYPES:
        return None
    return f"'{kind}' is not a usual device type" + (suggestion(kind, DEVICE_TYPES) or ", as 'cpu' and 'cuda' are")


def _phase(value: object) -> str:
    name = _text(value).lower()
    if name not in PHASES:
        raise ValueError(f"unknown phase '{value}'" + (suggestion(name, PHASES) or f"; use {', '.join(PHASES)}"))
    return name


def _address(value: object) -> str | None:
    if value is None:
        return None
    found = _ADDRESS.fullmatch(str(value).strip())
    if not found:
        raise ValueError(f"{value!r} is not an address; write 'STEP:N', such as '2:9'")
    return f"{int(found[1])}:{int(found[2])}{found[3] or ''}"


MATCHERS = {
    "shape": Matcher(shapes.pattern_of, shapes.matches),
    "dtype": Matcher(_dtype, operator.eq),
    "device": Matcher(_device, _device_matches, _device_warning),
    "op": Matcher(lambda value: ops.canonical(_text(value)), ops.matches, ops.warning),
    "module": Matcher(_optional_name, _name_matches),
    "param": Matcher(_optional_name, _name_matches),
    "phase": Matcher(_phase, operator.eq),
    "address": Matcher(_address, operator.eq),
}
