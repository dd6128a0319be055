"""What decides a call's results besides its arguments: random generators, autocast and the grad mode."""

import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from .objects import contents_of, differs, put_back


class Environment:
    """Taken for every call, so it is spare. Python's and NumPy's generators cost more, and are kept on request."""

    __slots__ = ("_autocast", "_device_states", "_host_state", "_others", "has_grad", "is_inference")

    def __init__(self, devices: Collection[torch.device], with_others: bool) -> None:
        self.has_grad = torch.is_grad_enabled()
        self.is_inference = torch.is_inference_mode_enabled()
        self._autocast = {"cpu": _autocast_of("cpu")}
        self._host_state = torch.default_generator.get_state()
        self._device_states = {}
        for device in devices:
            self._autocast[device.type] = _autocast_of(device.type)
            if get_state := getattr(torch.get_device_module(device.type), "get_rng_state", None):
                self._device_states[device] = get_state(device)
        self._others = [(each, contents_of(each) or {}) for each in _other_generators()] if with_others else ()

    @classmethod
    def of_training(cls, host_state: torch.Tensor) -> "Environment":
        """For a call on the host that had gradients on and autocast off, of which only this was kept."""
        made = cls.__new__(cls)
        made.has_grad, made.is_inference, made._autocast = True, False, {"cpu": None}
        made._host_state, made._device_states, made._others = host_state, {}, ()
        return made

    @property
    def has_others(self) -> bool:
        return bool(self._others)

    @property
    def others_have_drawn(self) -> bool:
        return any(differs(contents_of(generator) or {}, state) for generator, state in self._others)

    @property
    def random_states(self) -> dict[str, Any]:
        """Those of torch, by device."""
        return {"cpu": self._host_state} | {str(device): state for device, state in self._device_states.items()}

    def restore_generators(self) -> None:
        torch.default_generator.set_state(self._host_state)
        for device, state in self._device_states.items():
            module = torch.get_device_module(device.type)
            # Setting it, even to what it is, makes cuDNN seed its recurrent layers' dropout anew.
            if not torch.equal(module.get_rng_state(device), state):
                module.set_rng_state(state, device)
        for generator, contents in self._others:
            put_back(generator, contents)

    def leave_autocast(self) -> None:
        self._autocast = dict.fromkeys(self._autocast)

    def draw_otherwise(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        for device in self._device_states:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device.type).set_rng_state(state, device)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.is_inference != torch.is_inference_mode_enabled():
                undo.enter_context(torch.inference_mode(self.is_inference))
            undo.enter_context(torch.set_grad_enabled(self.has_grad))
            # The cache holds casts of the weights that belong to the real graph.
            _set(undo, torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), False)
            for kind, dtype in self._autocast.items():
                if dtype or _autocast_of(kind):
                    _set(undo, partial(torch.set_autocast_enabled, kind), torch.is_autocast_enabled(kind), bool(dtype))
                if dtype:
                    _set(undo, partial(torch.set_autocast_dtype, kind), torch.get_autocast_dtype(kind), dtype)
            yield


def _set(undo: ExitStack, setter: Callable[[Any], object], now: object, wanted: object) -> None:
    setter(wanted)
    undo.callback(setter, now)


def _autocast_of(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _other_generators() -> list[object]:
    """The hidden instances behind the functions of `random` and `numpy.random`."""
    numpy_random = sys.modules.get("numpy.random")
    functions = (random.getstate, *([numpy_random.get_state] if hasattr(numpy_random, "get_state") else ()))  # type: ignore[union-attr]
    return [function.__self__ for function in functions if hasattr(function, "__self__")]
