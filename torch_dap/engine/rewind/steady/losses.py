"""One of torch's own loss functions. It changes nothing, so it runs without the mode, and again if that ends badly."""

from collections.abc import Callable
from math import isfinite
from sys import _getframe
from types import NoneType
from typing import Any

from torch import Tensor, is_grad_enabled

from ....tensors.torch_internals import (
    hide_from_compiler,
    in_transform,
    item_of,
    next_sequence_number,
    pop_mode,
    push_plain_mode,
    saved_tensors_hooks,
)
from ...base.stacks import Site
from ...context import Context
from ...ops.lineage import UNREAD
from ...ops.thread_state import ThreadState
from ..watcher import Watcher
from .part import Steady

_PLAIN = frozenset({Tensor, NoneType, int, float})
_MOST_SITES, _MOST_NODES = 256, 32


class SteadyLoss(Steady):
    def __init__(self, context: Context, watcher: Watcher, function: Callable[..., Any]) -> None:
        super().__init__(context, watcher)
        self._function = function
        #: For each site, the operations that made its nodes when it last ran under the mode.
        self._operations: dict[Site, list[str]] = {}
        self._learning: tuple[ThreadState, Site, int] | None = None

    def run(self, args: tuple[Any, ...]) -> Tensor | None:
        """Called by the function's wrapper. After None, that runs it under the mode, and then calls `learn`."""
        state = self._state()
        if not (state and state.calls and state.until_detailed > 0 and is_grad_enabled()):
            return None
        if not _PLAIN.issuperset(map(type, args)):
            return None
        # A checkpoint counts what is saved, so nothing inside one may run twice.
        if in_transform() or saved_tensors_hooks(True):
            return None
        try:
            site = self._site_of(_getframe(2))
        except Exception as error:
            self._context.session.fault(error)
            return None
        if (names := self._operations.get(site)) and state.forward_sites:
            first, mode = next_sequence_number(), pop_mode(None)
            try:
                loss: Tensor = self._function(*args)
                is_sound = loss.is_cpu and isfinite(item_of(loss))
            except Exception:  # The program gets it from the run under the mode, with help.
                is_sound = False
            finally:
                push_plain_mode(mode)
                state.sequence_number, state.counted_from_start = next_sequence_number(), False
            if is_sound and state.sequence_number == first + len(names):
                state.forward_sites.runs.append((first, site, names))
                unread = (loss.shape, loss.dtype, names[-1], site, self._clock.step, args[0].shape)
                setattr(loss.untyped_storage(), UNREAD, unread)
                return loss
        self._learning = (state, site, next_sequence_number())
        return None

    def learn(self, loss: Any) -> None:
        if (learning := self._learning) is None or learning[0] is not self._state():
            return
        (state, site, first), self._learning = learning, None
        numbers, sites = range(first, next_sequence_number()), state.forward_sites
        is_plain = type(loss) is Tensor and loss.is_cpu and not loss.ndim and loss.is_floating_point()
        made = map(sites.get, numbers) if is_plain and sites and len(numbers) <= _MOST_NODES else ()
        names = [each[1] for each in made if each and each[0] is site]
        if len(self._operations) >= _MOST_SITES:
            self._operations.clear()
        self._operations[site] = names if len(names) == len(numbers) else []


for _function in (SteadyLoss.run, SteadyLoss.learn):
    hide_from_compiler(_function)
