"""Modules, optimizers, data loaders and process groups."""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .names import private

_LOSS_NAMES = "cross_entropy_loss nll_loss_nd binary_cross_entropy mse_loss l1_loss smooth_l1_loss huber_loss"
#: The owner and names of what `torch.nn.functional` calls for its commonest losses.
LOSS_FUNCTIONS = (private("_C._nn"), _LOSS_NAMES.split())
NEXT_BATCH: tuple[type, str] = (private("utils.data.dataloader._BaseDataLoaderIter"), "__next__")


def script_as_operator(wrapper: object, name: str) -> Callable[[], object]:
    """TorchScript knows torch's functions by `id`, and would try to compile a wrapper. Returns the undoing."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(wrapper)] = name
    return lambda: table.pop(id(wrapper), None)


def has_unscaled(scaler: Any) -> bool:
    """Whether a GradScaler has unscaled any optimizer's gradients since its last `update`."""
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def collectives_so_far() -> int:
    """In all process groups together. 0 if some back end does not count them."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:
        return 0


MODULE_CALL: CodeType = private("nn.Module._call_impl").__code__
OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_optimizers = sys.modules[torch.optim.Optimizer.__module__]
CHECKPOINT_MODULES = ("torch.utils.checkpoint", "torch.distributed._composable.checkpoint_activation")


def has_other_step_hooks(optimizer: Any) -> bool:
    """Besides the one global hook of each kind that is ours."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return max(map(len, GLOBAL_STEP_HOOKS)) > 1


#: What `is_bounded` and `has_other_step_hooks` ask of an optimizer, in dictionaries that change in place.
settings_of = attrgetter("param_groups", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS = (_optimizers._global_optimizer_pre_hooks, _optimizers._global_optimizer_post_hooks)


def step_count_readers() -> list[tuple[object, str]]:
    """The owner and name of each function through which torch's optimizers call `item` on a count of steps."""
    modules = (sys.modules[f"torch.optim.{name}"] for name in ("adam", "adamax", "nadam", "radam"))
    return [(module, "_get_value") for module in modules if hasattr(module, "_get_value")]


def group_store() -> Any:
    """The key-value store that all ranks share."""
    return torch.distributed.distributed_c10d._get_default_store()


def persistent_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def is_built(module: torch.nn.Module) -> bool:
    """False until `Module.__init__` has run, when asking for its members would raise."""
    return "_modules" in vars(module)


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module | None]]:
    """`named_children` would drop a layer that is used twice, and so shift the positions after it."""
    return list(module._modules.items())


def member_at(module: Any, name: str) -> Tensor | None:
    """The parameter or buffer of that dotted name. `get_parameter` could run a property of the user's."""
    *path, last = name.split(".")
    for child in path:
        if child not in module._modules or (module := module._modules[child]) is None:
            return None
    return next((members[last] for members in (module._parameters, module._buffers) if last in members), None)


def brings_parameters(owner: Any, name: str, new: Any) -> bool:
    """Of a parameter or module that is about to be registered. Either module may be half built."""
    is_parameter = isinstance(new, torch.Tensor)
    if vars(owner).get("_parameters" if is_parameter else "_modules", {}).get(name) is new:
        return False
    pending, seen = [] if is_parameter else [new], set()
    while pending:
        if (module := pending.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            if vars(module).get("_parameters", True):
                return True
            pending += vars(module)["_modules"].values()
    return is_parameter
