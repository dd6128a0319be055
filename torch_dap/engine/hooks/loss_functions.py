"""Wraps the functions in C behind torch's commonest losses, which then run without the mode in a steady step."""

from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...tensors import torch_internals as internals
from ..base.stacks import leave_out_this_frame
from ..context import Context
from ..rewind.steady.losses import SteadyLoss
from ..rewind.watcher import Watcher
from .patches import Function, Patches


def watch_losses(context: Context, watcher: Watcher, patches: Patches) -> None:
    owner, names = internals.LOSS_FUNCTIONS
    for name in names:
        patches.wrap(owner, name, partial(_around, context, watcher), hides_callees=False)
        patches.on_undo(internals.script_as_operator(getattr(owner, name), f"aten::{name}"))


def _around(context: Context, watcher: Watcher, original: Function) -> Function:
    steady = SteadyLoss(context, watcher, original)

    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        try:
            if is_dynamo_compiling() or kwargs:
                return original(*args, **kwargs)
            if (loss := steady.run(args)) is None:
                steady.learn(loss := original(*args))
            return loss
        except BaseException as error:
            leave_out_this_frame(error)
            raise

    return compute_loss
