"""Name an argument's axes from its jaxtyping annotation, and say where the two disagree. jaxtyping is not imported."""

import dis
import gc
import re
import sys
import typing
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from .view import Place

#: For each axis name, its sizes and the argument that fixed them.
Bindings = dict[str, tuple[tuple[int, ...], str]]

_ARITHMETIC = re.compile(r"(?:\w+|[-+()]|\*(?!\*)|//)+")


def axis_note(value: Any, place: Place) -> list[str]:
    """`(batch=4 seq=16)` for an annotated argument of the frame; nothing for any other value."""
    frame, name = place.frame, place.expression
    if "jaxtyping" not in sys.modules or frame is None or name not in frame.f_code.co_varnames:
        return []
    bindings: Bindings = {}
    for argument, choices in _annotations(frame.f_code).items():
        current = frame.f_locals.get(argument)
        if not hasattr(type(current), "shape") or getattr(current, "is_nested", False):
            continue
        attempts = [(_check(current, choice, argument, trial := dict(bindings)), trial) for choice in choices]
        (axes, problem), trial = min(attempts, key=lambda attempt: attempt[0][1] is not None)
        is_reassigned = _is_reassigned(frame, argument)
        if argument == name and current is value:
            if problem and is_reassigned:  # The annotation speaks of what the caller passed.
                return []
            words = [f"mismatch: {problem};"] if problem else []
            words += axes
            return [f"({' '.join(words).rstrip(';')})"] if words else []
        if not is_reassigned:
            bindings = trial
    return []


def _check(value: Any, annotation: Any, argument: str, bindings: Bindings) -> tuple[list[str], str | None]:
    """The axes as `name=size`, and the first disagreement."""
    tokens, shape = annotation.dim_str.split(), tuple(value.shape)
    variadic = next((at for at, token in enumerate(tokens) if token == "..." or "*" in _modifiers(token)), None)
    spare = len(shape) - len(tokens)
    if spare != 0 if variadic is None else spare < -1:
        return [], f'{len(shape)}-d, annotated "{annotation.dim_str}"'
    axes, problems = [], []
    dtype = str(value.dtype).removeprefix("torch.")
    if isinstance(annotation.dtypes, tuple | list) and not any(re.fullmatch(d, dtype) for d in annotation.dtypes):
        problems.append(f"{dtype}, annotated {annotation.dtype.__name__}")
    for position, token in enumerate(tokens):
        width = spare + 1 if position == variadic else 1
        sizes, shape = shape[:width], shape[width:]
        label, _, rule = token.rpartition("=")
        modifiers = _modifiers(label) + _modifiers(rule)
        rule = rule.lstrip("#*_?")
        name = label.lstrip("#*_?") or rule
        axes.append(
            f"{name}={_sizes_text(sizes)}" if name and name != "..." and not name.isdigit() else _sizes_text(sizes)
        )
        if "_" in modifiers or rule == "..." or ("#" in modifiers and (position == variadic or sizes == (1,))):
            continue
        expected, source = (
            bindings.setdefault(rule, (sizes, argument)) if rule.isidentifier() else _solve(rule, bindings)
        )
        if expected != sizes and source:
            axis = f"axis {position}" if name.isdigit() else name
            problems.append(f"{axis} is {_sizes_text(sizes)}, but {_sizes_text(expected)} in {source}")
    return axes, next(iter(problems), None)


def _modifiers(token: str) -> str:
    return token[: len(token) - len(token.lstrip("#*_?"))]


def _sizes_text(sizes: tuple[int, ...]) -> str:
    return "×".join(map(str, sizes)) or "()"


def _solve(rule: str, bindings: Bindings) -> tuple[tuple[int, ...], str]:
    """The size that `3` or `dim-1` asks for. The source is empty when that cannot be told."""
    known = {name: sizes[0] for name, (sizes, _) in bindings.items() if len(sizes) == 1}
    if not _ARITHMETIC.fullmatch(rule):
        return (), ""
    try:
        return (eval(rule, {"__builtins__": {}}, known),), "the annotation"
    except (NameError, SyntaxError, TypeError, ZeroDivisionError):
        return (), ""


def _is_reassigned(frame: FrameType, name: str) -> bool:
    """Whether a statement that assigns to the name may have run: one above, or any in a function that loops."""
    instructions = list(dis.get_instructions(frame.f_code))
    loops = any("JUMP_BACKWARD" in instruction.opname for instruction in instructions)
    return any(
        instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        and name in _stored_names(instruction)
        and (loops or instruction.offset < frame.f_lasti)
        for instruction in instructions
    )


def _stored_names(instruction: dis.Instruction) -> tuple[str, ...]:
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return names[:1] if "LOAD" in instruction.opname else names  # Python 3.13 fuses pairs of instructions.


@lru_cache(maxsize=64)
def _annotations(code: CodeType) -> dict[str, list[Any]]:
    """For each annotated argument, in order, the array types that it may be."""
    # A frame does not know its function, and decorators and closures hide it from a search by name.
    function = next((found for found in gc.get_referrers(code) if type(found) is FunctionType), None)
    if function is None:
        return {}
    found = {name: list(_array_types(hint, function)) for name, hint in function.__annotations__.items()}
    return {name: choices for name, choices in found.items() if choices and name != "return"}


def _array_types(hint: object, function: FunctionType) -> Iterator[Any]:
    if isinstance(hint, str):
        try:
            hint = eval(hint, dict(function.__globals__))
        except Exception:  # It may use names that exist only for a type checker; then there is nothing to show.
            return
    if isinstance(getattr(hint, "dim_str", None), str):
        yield hint
    elif getattr(typing.get_origin(hint), "__name__", "") in ("Union", "UnionType"):
        for choice in typing.get_args(hint):
            yield from _array_types(choice, function)
