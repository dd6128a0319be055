"""Ordinary Python in a breakpoint's condition or log message, with the condition language's words as functions."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ..conditions.errors import suggestion
from ..conditions.patterns import MATCHERS
from ..engine.core import get_engine
from . import notices
from .command import is_tensor, namespace


def holds(text: str, frame: FrameType) -> bool:
    """A condition that fails is reported once, and does not stop."""
    names = _names(frame)
    try:
        value = eval(_compiled(text), names)
        if is_tensor(value) and value.numel() != 1:
            raise ValueError(f"it gives a tensor of {value.numel()} elements; add .any() or .all()")
        return bool(value)
    except (Exception, SystemExit) as error:
        advice = suggestion(error.name or "", names) if isinstance(error, NameError) else ""
        notices.tell_once(text, f"The breakpoint condition `{text}` failed: {type(error).__name__}: {error}{advice}")
        return False


def format_log(text: str, frame: FrameType | None, **extra: object) -> str:
    """Fills in each {expression}. A tensor is shown by its summary."""
    names = {**extra, **({} if frame is None else _names(frame))}
    return "".join(_shown(part, names) if is_expression else part for part, is_expression in _parts(text))


def _parts(text: str) -> Iterator[tuple[str, bool]]:
    start = depth = 0
    for index, character in enumerate(text):
        if character == "{":
            depth += 1
            if depth == 1:
                yield text[start:index], False
                start = index
        elif character == "}" and depth:
            depth -= 1
            if depth == 0:
                yield text[start + 1 : index], bool(text[start + 1 : index].strip())
                start = index + 1
    yield text[start:], False


def _shown(expression: str, names: dict[str, Any]) -> str:
    try:
        value = eval(_compiled(expression), names)
        if not is_tensor(value):
            return str(value)
        from ..tensors.summary import summarize

        return summarize(value)
    except (Exception, SystemExit) as error:
        return f"<{type(error).__name__}: {error}>"


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text.strip(), "<breakpoint>", "eval")


def _names(frame: FrameType) -> dict[str, Any]:
    return {**_functions(), **namespace(frame)}


def _statistic(word: str, value: Any, *arguments: float) -> Any:
    from ..tensors.statistics import Statistics

    result = getattr(Statistics(_as_tensor(value)), word)
    return result(*arguments) if word == "within" else result


def _as_tensor(value: Any) -> Any:
    if "torch" not in sys.modules:
        raise RuntimeError("the program has not imported torch")
    return value if is_tensor(value) else sys.modules["torch"].as_tensor(value)


def _grad_norm(parameter: Any) -> float:
    return float("nan") if parameter.grad is None else float(parameter.grad.detach().norm(dtype=_wide(parameter)))


def _wide(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.promote_types(tensor.dtype, torch.float32)


def _matching(word: str, base: type) -> type:
    """A `base` whose `==` matches as the word's does in a tensor condition: `shape(x) != (None, 3, ...)`."""

    def matches(value: Any, pattern: object) -> bool:
        return MATCHERS[word].matches_any_unread(base(value), [pattern])

    return type(word, (base,), {"__eq__": matches, "__ne__": lambda value, pattern: not matches(value, pattern)})


_Shape, _Dtype, _Device = _matching("shape", tuple), _matching("dtype", str), _matching("device", str)


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    statistics = "nan inf nonfinite nan_count inf_count absmax absmin mean std rms norm zeros within".split()  # noqa: SIM905
    return {
        **{word: functools.partial(_statistic, word) for word in statistics},
        "shape": lambda value: _Shape(_as_tensor(value).shape),
        "ndim": lambda value: _as_tensor(value).ndim,
        "numel": lambda value: _as_tensor(value).numel(),
        "dtype": lambda value: _Dtype(str(_as_tensor(value).dtype).removeprefix("torch.")),
        "device": lambda value: _Device(_as_tensor(value).device),
        "grad_norm": _grad_norm,
        "step": lambda: get_engine().step,
        "rank": lambda: get_engine().rank,
    }
