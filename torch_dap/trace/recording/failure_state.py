"""The state to reproduce a failed step, in a file that `torch.load` opens with its defaults, on any machine."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...engine.rewind.callees import unwrapped
from ...engine.rewind.failed_step import FailedStep, Given
from ...engine.rewind.state.environment import Environment
from ...tensors import torch_internals as internals

_DEEPEST = 12


def write_state(file: Path, step: FailedStep) -> Path:
    environments = [each.environment for each in step.inputs if each.environment]
    models = ((model, _tensors_of(model)) for model in map(unwrapped, step.models))
    state = {
        "models": _by_class((model, tensors) for model, tensors in models if tensors),
        # That of a subclass may wait for the other ranks.
        "optimizers": _by_class((each, Optimizer.state_dict(each)) for each in _with_wrapped(step.optimizers)),
        "inputs": list(map(_described, step.inputs)),
        "random": (environments[0] if environments else Environment((), False)).random_states,
    }
    draft = file.with_suffix(".part")
    try:
        with draft.open("wb") as stream:
            torch.save(_plain(state, {}), stream)
        os.replace(draft, file)
    finally:
        draft.unlink(missing_ok=True)
    return file


def _tensors_of(model: Module) -> dict[str, Tensor]:
    """As `state_dict` names them. That method runs the program's hooks, which may wait for the other ranks."""
    return dict(model.named_parameters(remove_duplicate=False)) | internals.persistent_buffers(model)


def _with_wrapped(optimizers: list[Optimizer]) -> list[Optimizer]:
    """One may leave its state to another that it holds, as `ZeroRedundancyOptimizer` does with this rank's share."""
    held = (each for outer in optimizers for each in vars(outer).values() if isinstance(each, Optimizer))
    own = (each for each in held if "state" in vars(each) and not any(each.state is one.state for one in optimizers))
    return [*optimizers, *own]


def _by_class(pairs: Iterable[tuple[object, object]]) -> dict[str, object]:
    named: dict[str, object] = {}
    for owner, state in pairs:
        name = type(owner).__name__
        named[f"{name}.{len(named)}" if name in named else name] = state
    return named


def _described(given: Given) -> dict[str, object]:
    random = {"random": given.environment.random_states} if given.environment else {}
    return {"name": given.name, "args": given.args, "kwargs": given.kwargs, **random}


def _plain(value: Any, tensors: dict[int, Tensor], depth: int = _DEEPEST) -> Any:
    """`tensors` has those that are done, so that tied weights are stored once. A sharded one is this rank's share."""
    if isinstance(value, Tensor):
        if id(value) not in tensors:
            local = value.detach().to_local() if hasattr(value, "to_local") else value.detach()  # type: ignore[attr-defined]
            tensors[id(value)] = local.as_subclass(Tensor).cpu() if not local.is_meta else local
        return tensors[id(value)]
    if type(value) in (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.Size):
        return value
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _plain(value.tolist(), tensors, depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if depth and isinstance(value, Mapping):
        return {_plain(key, tensors, 0): _plain(each, tensors, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list | tuple):
        items = [_plain(each, tensors, depth - 1) for each in value]
        return tuple(items) if isinstance(value, tuple) else items
    return f"<{type(value).__name__}>"
