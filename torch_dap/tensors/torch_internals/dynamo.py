"""Keeping Dynamo off our code, and telling what it has compiled."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from . import older_torch
from .dispatch import DispatchMode, mode_at, mode_count
from .names import COMPILE, private, supports

COMPILED_REGION_MODULE = "torch._dynamo.eval_frame"

_eval_frame = private("_C._dynamo.eval_frame", COMPILE)
_HAS_SKIP_FLAG = hasattr(_eval_frame, "skip_code_recursive_flag")  # In torch 2.6, in place of strategies.
if not _HAS_SKIP_FLAG:
    _set_strategy = private("_C._dynamo.eval_frame.set_code_exec_strategy", COMPILE)
    _Strategy = private("_C._dynamo.eval_frame._FrameExecStrategy", COMPILE)
    _Action = private("_C._dynamo.eval_frame._FrameAction", COMPILE)
_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)
COMPILER_MODULE = "torch._dynamo"
#: Modules that call `torch.compile` to capture a graph, not for speed. Run eagerly, they would lose gradients.
_GRAPH_CAPTURERS = ("torch._higher_order_ops", "torch.nn.attention", "torch.export", "torch._export", "torch.onnx")


def hide_from_compiler(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Keeps Dynamo from compiling the function, and perhaps anything it calls, when it runs between compiled graphs."""
    if _HAS_SKIP_FLAG:
        older_torch.hide_by_calling(function.__code__, _eval_frame, with_callees)
    elif supports(COMPILE):
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP if with_callees else _Action.DEFAULT))


def leave_compiled_step(optimizer: object) -> None:
    """Called while Dynamo traces a step's hooks, makes them run for real.

    Torch's own optimizers break the graph anyway. Any other may be under `fullgraph=True`, and is left alone.
    """
    if type(optimizer).__module__.startswith("torch.optim."):
        torch._dynamo.graph_break()


@dataclass
class EagerStance:
    """Makes functions under `torch.compile` run eagerly, in a way that lets them compile again afterwards."""

    on_eager_call: Callable[[], None]
    #: Only where a mode is on. Elsewhere the program's own stance holds.
    under_a_mode: bool = False

    def __post_init__(self) -> None:
        self._frames = cast(Any, sys.modules[COMPILED_REGION_MODULE])
        self._before = self._frames._stance
        self._choose_before = self._frames._callback_from_stance
        # Assigned, since `set_stance` refuses to be called from a compiled function such as a training step.
        self._ours = self._frames._stance = self._frames.DynamoStance("force_eager")
        if self.under_a_mode:
            self._frames._stance = self._before
        self._frames._callback_from_stance = self._choose
        hide_from_compiler(EagerStance._choose)

    def end(self) -> None:
        if self._frames._stance is self._ours:
            self._frames._stance = self._before
        else:  # The program has set its own, and may yet put ours back.
            vars(self._ours).update(vars(self._before))
        self._frames._callback_from_stance = self._choose_before

    def _choose(self, callback: Any) -> Any:
        if self.under_a_mode and not (callback and mode_count() and isinstance(mode_at(0), DispatchMode)):
            return self._choose_before(callback)
        if callback and (self.under_a_mode or self._frames._stance is self._ours):
            caller = sys._getframe(1).f_back
            name = caller.f_globals.get("__name__", "") if caller else ""
            if _is_exporting() or name.startswith(_GRAPH_CAPTURERS) or _is_export(callback):
                return callback
            self.on_eager_call()
            return None
        return self._choose_before(callback)


def _is_export(callback: Any) -> bool:
    inner = getattr(callback, "_torchdynamo_orig_backend", None) or getattr(
        callback, "_torchdynamo_orig_callable", None
    )
    return bool(getattr(inner, "_export", False))


def has_compiler() -> bool:
    return hasattr(sys.modules.get(COMPILED_REGION_MODULE), "DynamoStance")


def compiler_entrance() -> tuple[type, str]:
    """The method that turns a function into its compiled form."""
    return sys.modules[COMPILED_REGION_MODULE]._TorchDynamoContext, "__call__"


def is_compiled_for_speed(compiler: Any, compiled: object) -> bool:
    """Asked inside that method. False for a module, whose `forward` comes by itself, and for torch's own captures."""
    if (
        not inspect.isfunction(compiled)
        or not getattr(compiler, "callback", None)
        or compiler.export
        or _is_exporting()
    ):
        return False
    frame = sys._getframe(2)
    while frame.f_back and (name := frame.f_globals.get("__name__", "")).partition(".")[0] == "torch":
        if name.startswith(_GRAPH_CAPTURERS):
            return False
        frame = frame.f_back
    return True


def pass_for_compiled(wrapper: Any) -> None:
    """Dynamo then looks through our wrapper as it does through its own."""
    if hasattr(wrapper, "_torchdynamo_wrapper_id"):
        wrapper._torchdynamo_wrapper_id = id(wrapper)


def is_compiled(module: torch.nn.Module) -> bool:
    return uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None) is not None


def uncompiled(target: Any) -> Any:
    if isinstance(target, torch.nn.Module):
        children = vars(target).get("_modules")  # A scripted module's is no dictionary.
        return children.get("_orig_mod", target) if isinstance(children, dict) else target
    inner = getattr(target, "_torchdynamo_orig_callable", target)
    inner = inspect.unwrap(inner) if inspect.isfunction(inner) else inner
    owner = getattr(inner, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else inner


def is_compiler_state(thing: object) -> bool:
    return type(thing).__module__.startswith(COMPILER_MODULE) and not isinstance(thing, torch.nn.Module)
