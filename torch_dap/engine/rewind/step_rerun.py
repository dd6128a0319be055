"""Running a logged step again from its start, so that its calls, the operations between them and its backwards all
share one graph. It leaves no mark.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..base.stacks import Site
from ..context import Context
from ..ops.call_sites import run_as_if_at
from ..ops.table import tensors_in
from ..ops.thread_state import ThreadState
from .callees import Callee
from .calls import KeptCall
from .rerun import Rerun
from .state.write_guard import CannotRerun
from .step_log import Item, LoggedStep, Use


class _Dropped(BaseException):
    """The item that made one of its arguments is no longer kept, or could not run. It is no fault."""


class StepRerun:
    def __init__(self, context: Context, state: ThreadState, step: LoggedStep) -> None:
        self._context, self._state, self._step = context, state, step
        self._originals: dict[int, Tensor] = {}
        #: Why parts of it could not be run again.
        self.gaps: list[str] = []
        #: Given each tensor that would get a gradient, and the gradient.
        self.on_gradient: Callable[[Tensor, Tensor], None] = lambda leaf, gradient: None
        #: Given each item with its arguments, before it runs.
        self.on_item: Callable[[Item, Any, Any], None] = lambda item, args, kwargs: None
        #: Whether its operations get addresses, which then hold among themselves.
        self.is_numbered = False

    @contextmanager
    def run(self) -> Iterator[None]:
        """Inside, each `Result` has its tensor."""
        context, state, items = self._context, self._state, self._step.items
        with ExitStack() as undo:
            with context.shield():
                self._originals = {key: values.clone() for key, (_, values) in self._step.originals.items()}
                whole = Rerun(context, state, _idle_call(items, context.sites.here(None)))
            whole.on_gradient = self.on_gradient
            undo.enter_context(whole.isolated())
            undo.callback(_forget_results, items)
            state.count = 0
            for item in items:
                self._run(item, whole, undo)
            yield

    def _run(self, item: Item, whole: Rerun, undo: ExitStack) -> None:
        try:
            results = self._run_call(item, item.call, undo) if item.call else self._run_operation(item, whole)
        except _Dropped:
            return
        except (CannotRerun, Exception) as error:
            if getattr(error, "reaches_program", False):
                raise
            why = error if isinstance(error, CannotRerun) else f"it raised {error!r}"
            self.gaps.append(f"{item.name}, because {why}")
            return
        finally:
            self._state.rerun = whole
        for result, tensor in zip(item.results, results, strict=False):
            result.again = tensor

    def _run_call(self, item: Item, call: KeptCall, undo: ExitStack) -> list[Tensor]:
        rerun = Rerun(self._context, self._state, call, call.seed)
        with self._context.shield():
            call.learn()
            for real, kept in zip(call.given, item.args, strict=True):
                if (kept.result.again is not None) if isinstance(kept, Use) else id(real) in self._originals:
                    rerun.stand_ins[id(real)] = self._decoded(kept, rerun)
        undo.enter_context(rerun.isolated())
        self.on_item(item, rerun.args, rerun.kwargs)
        if call.callee.obstacle:
            raise CannotRerun(call.callee.obstacle)
        self._state.counted_from_start = self.is_numbered
        rerun.forward(keeps_graph=True)
        return rerun.outputs

    def _run_operation(self, item: Item, whole: Rerun) -> list[Tensor]:
        with self._context.shield(), torch.enable_grad():
            args, kwargs = self._decoded(item.args, whole), self._decoded(item.kwargs, whole)
        self.on_item(item, args, kwargs)
        if item.environment is not None:
            with self._context.shield():
                item.environment.restore_generators()
        self._state.counted_from_start = self.is_numbered
        with whole.call.environment.entered(), torch.set_grad_enabled(item.has_grad):
            return list(tensors_in([run_as_if_at(item.site, item.function, args, kwargs)]))

    def _decoded(self, value: Any, rerun: Rerun) -> Any:
        if isinstance(value, list):
            return [self._decoded(each, rerun) for each in value]
        if isinstance(value, dict):
            return {name: self._decoded(each, rerun) for name, each in value.items()}
        if not isinstance(value, Use):
            return self._originals[id(value)] if id(value) in self._originals else rerun.stand_in(value)
        tensor = value.result.again
        if tensor is None:
            raise _Dropped
        if value.requires_grad and not tensor.requires_grad:
            value.result.again = tensor = tensor.detach().requires_grad_()
        return tensor if tensor.requires_grad == value.requires_grad else tensor.detach()


def _idle_call(items: list[Item], site: Site) -> KeptCall:
    """One that does nothing, in whose rerun the operations between the real calls run."""
    call = KeptCall(Callee(tuple, lambda: tuple), (), tuple, (), {}, site)
    for item in items:
        call.callee.devices |= item.call.callee.devices if item.call else set()
    call.begin(has_grad=True)
    call.environment.leave_autocast()
    return call


def _forget_results(items: list[Item]) -> None:
    for item in items:
        for result in item.results:
            result.again = None
