"""Every private name of torch that we use, so that a new release of torch has one file to be read against.

A name that is missing is replaced by a stand-in that raises, and `missing` says which feature that costs.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from operator import methodcaller
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import older_torch

OPERATIONS = "Tensor breakpoints"
BACKWARD = "Checks of the loss and of gradients"
PROFILER = "Hiding from the profiler"
COMPILE = "Watching code under torch.compile"

_absent: list[tuple[str, str]] = []


def _private(path: str, feature: str = OPERATIONS) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        _absent.append((path, feature))

    def stand_in(*_: object, **__: object) -> None:
        raise AttributeError(f"torch {torch.__version__} has no torch.{path}")

    return stand_in


def missing() -> list[str]:
    return [f"{feature}: off, because torch {torch.__version__} has no torch.{path}." for path, feature in _absent]


def supports(feature: str) -> bool:
    return all(feature != lost for _, lost in _absent)


# Dispatch

_mode_base = _private("utils._python_dispatch.TorchDispatchMode")
mode_count: Callable[[], int] = _private("_C._len_torch_dispatch_stack")
mode_at: Callable[[int], Any] = _private("_C._get_dispatch_stack_at")
_push = _private("_C._push_on_torch_dispatch_stack")
_pop = _private("_C._pop_torch_dispatch_stack")
_set_mode = _private("_C._set_dispatch_mode")
_key_is_included = _private("_C._dispatch_tls_is_dispatch_key_included")
_key_is_excluded = _private("_C._dispatch_tls_is_dispatch_key_excluded")
_include_key = _private("_C._dispatch_tls_set_dispatch_key_included")
_DispatchKey = _private("_C.DispatchKey")
without_torch_function = _private("_C.DisableTorchFunction")
with_torch_function = _private("_C._EnableTorchFunction")
has_function_mode: Callable[[], bool] = _private("_C._is_torch_function_mode_enabled")
_excluded_keys = _private("_C._dispatch_tls_local_exclude_set")
_included_keys = _private("_C._dispatch_tls_local_include_set")
_force_keys = _private("_C._ForceDispatchKeyGuard")
_KeySet = _private("_C.DispatchKeySet")
pop_mode: Callable[[None], Any] = _pop
push_plain_mode: Callable[[Any], None] = _push
#: The methods themselves, past any wrapper.
item_of: Callable[[Tensor], Any] = _private("_C.TensorBase.item")
list_of: Callable[[Tensor], Any] = _private("_C.TensorBase.tolist")
flattened: Callable[[list[Tensor]], Tensor] = _private("_C._nn.flatten_dense_tensors")
norms_of: Callable[[list[Tensor]], list[Tensor]] = _private("_foreach_norm")
tracing_state: Callable[[], Any] = _private("_C._get_tracing_state")
_set_tracing_state = _private("_C._set_tracing_state")
_without_functorch = _private("_C._DisableFuncTorch")
_without_autocast = _private("_C._DisableAutocast")
_OpOverload = _private("_ops.OpOverload")
set_grad_enabled: Callable[[bool], None] = _private("_C._set_grad_enabled")
_AS_IT_IS = nullcontext()


class DispatchMode(_mode_base if isinstance(_mode_base, type) else object):  # type: ignore[misc]
    """A mode that compilers may ignore. Its handler must be hidden from Dynamo with `hide_from_compiler`."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(_mode_base, "supports_higher_order_operators"):
            older_torch.give_rules_to(cls, _private("_ops.HigherOrderOperator"))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that this asks for imports Dynamo, which takes seconds, and slows every call.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def push_mode(mode: Any) -> None:
    if hasattr(mode, "_mode_key"):  # Fake, proxy and functional modes have slots of their own.
        _set_mode(mode)
    else:
        _push(mode)


def pop_modes() -> list[Any]:
    """Empties this thread's stack of modes, and returns them in the order that pushes them back."""
    count = mode_count()
    return [] if not count else [_pop(None)] if count == 1 else [_pop(None) for _ in range(count)][::-1]


def is_being_traced() -> bool:
    """Whether tensors may be stand-ins, and whatever we ran on them would end up in someone's graph."""
    return is_compiling() or tracing_state() is not None or (mode_count() > 0 and hasattr(mode_at(0), "_mode_key"))


@contextmanager
def without_transforms() -> Iterator[None]:
    """Switches off the JIT's tracer, the transforms of `torch.func` and autocast."""
    with ExitStack() as undo:
        # Only when there is one: inside `torch.tensor`, where a stop can be, setting it fails an assertion.
        if (tracer := tracing_state()) is not None:
            _set_tracing_state(None)
            undo.callback(_set_tracing_state, tracer)
        with _without_functorch(), _without_autocast():
            yield


def restore_dispatch_to_modes() -> None:
    """Leaving `inference_mode` puts back the dispatch keys from before a mode was pushed inside it."""
    if mode_count() and not _key_is_included(_DispatchKey.Python):
        _include_key(_DispatchKey.Python, True)
        _include_key(_DispatchKey.PythonTLSSnapshot, True)


is_in_a_mode_s_handler: Callable[[], bool] = partial(_key_is_excluded, getattr(_DispatchKey, "ZeroTensor", None))


def with_lazy_values() -> Any:
    """A context in which conjugate, negative and all-zero tensors mean what they should.

    Inside a mode's handler torch stops resolving them, so the first two read wrongly and the third, which has no
    memory, crashes the process.
    """
    if not _key_is_excluded(_DispatchKey.ZeroTensor):
        return _AS_IT_IS
    return _force_keys(_included_keys(), _excluded_keys() - _lazy_keys())


def with_version_counting() -> Any:
    """A context in which in-place operations raise their tensors' versions, as they do not inside a handler."""
    return _force_keys(_included_keys(), _excluded_keys() - _KeySet(_DispatchKey.ADInplaceOrView))


@cache
def _lazy_keys() -> Any:
    return _KeySet(_DispatchKey.Conjugate) | _KeySet(_DispatchKey.Negative) | _KeySet(_DispatchKey.ZeroTensor)


def schema_of(function: Any) -> Any:
    """None for a higher-order operator."""
    return function._schema if isinstance(function, _OpOverload) else None


def kernel_of(function: Any) -> Callable[..., Any]:
    """What calling the overload calls, one Python frame sooner. Subclasses do more, so they are called as they are."""
    return function._op if type(function) is _OpOverload else function  # type: ignore[no-any-return]


def is_decomposed(function: Any) -> bool:
    """Whether a mode sees this operation only under `inference_mode`, and its parts otherwise."""
    return bool(function.has_kernel_for_dispatch_key(_DispatchKey.CompositeImplicitAutograd))


def wraps_plain_tensors(subclass: type) -> bool:
    """True for DTensor and its like, whose operations can be watched on what they wrap."""
    return hasattr(subclass, "__tensor_flatten__")


#: The tensor under the wrappers of `torch.func`'s transforms. Public since torch 2.7.
untransformed = getattr(torch.func, "debug_unwrap", None) or older_torch.debug_unwrap_by(_private("_C._functorch"))


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def sparse_indices(tensor: Tensor) -> Tensor:
    """Of a COO tensor, without the sort that coalescing takes. They may repeat."""
    return tensor._indices()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


custom_backend_name: Callable[[], str] = _private("_C._get_privateuse1_backend_name")


# Autograd

next_sequence_number: Callable[[], int] = _private("_C._autograd._get_sequence_nr")
current_node: Callable[[], Any] = _private("_C._current_autograd_node")
#: -1 outside backward.
graph_task: Callable[[], int] = _private("_C._current_graph_task_id")
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
_private("autograd._engine_run_backward", BACKWARD)
#: The function through which `backward` and `autograd.grad` enter the engine: its owner and name.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")


def in_backward() -> bool:
    return graph_task() != -1


def python_forward_of(node: Any) -> CodeType | None:
    """None unless the node belongs to an `autograd.Function`."""
    forward = getattr(getattr(node, "_forward_cls", None), "forward", None)
    return getattr(inspect.unwrap(forward), "__code__", None) if forward else None


def function_of(node: Any) -> Any:
    """The `autograd.Function` that a node belongs to."""
    return node._forward_cls


def around_function_apply(make_wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[[], None]:
    """Wraps what `Function.apply` calls, and returns the undoing. Dynamo knows `apply` itself, and programs keep it."""
    base: Any = torch.autograd.function._SingleLevelFunction
    in_c: Any = vars(torch._C._FunctionBase)["apply"]
    wrapper = make_wrapper(in_c)
    hide_from_compiler(wrapper, with_callees=False)
    base.apply = classmethod(wrapper)
    return lambda: delattr(base, "apply")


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


def saved_tensors_of(node: Any) -> Iterator[Tensor]:
    """Without unpacking them, which could run a checkpoint again. An older torch shows none."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # The node has run, and freed them.
            raw = getattr(node, name)
            found = (getattr(each, "data", None) for each in (raw if isinstance(raw, tuple | list) else (raw,)))
            yield from (each for each in found if isinstance(each, Tensor))


def output_of(node: Any, position: int) -> tuple[torch.dtype, list[int]] | None:
    """The dtype and shape of one result of the node's forward."""
    outputs = getattr(node, "_input_metadata", ())
    return (outputs[position].dtype, outputs[position].shape) if position < len(outputs) else None


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensor_faults(node: Any) -> Iterator[tuple[str, Tensor | None]]:
    """Why each of a node's saved tensors cannot be unpacked, with the tensor where torch lets us see it."""
    for name in _saved_names(node.__class__):
        try:
            raw = getattr(node, name)
        except RuntimeError as error:  # The node has run, and freed them.
            yield str(error), None
            continue
        saved = raw if isinstance(raw, tuple | list) else (raw,)
        if any(getattr(each, "unpack_hook", None) for each in saved):
            continue  # Unpacking would run the program's hooks, and such tensors have no version check.
        try:
            getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
        except RuntimeError as error:
            for each in saved:
                yield str(error), getattr(each, "data", None)


# The profiler

record_for_profiler: Callable[[bool], None] = _private("_C._autograd._enable_record_function", PROFILER)
is_profiling: Callable[[], bool] = _private("_C._autograd._profiler_enabled", PROFILER)
_private("autograd.profiler._set_is_profiler_enabled", PROFILER)
SWITCH_PROFILER = (torch.autograd.profiler, "_set_is_profiler_enabled")


def saved_number(node: Any, name: str) -> int:
    return int(getattr(node, f"_saved_{name}"))


def saved_axes(node: Any) -> list[int]:
    """The `dim` that its operation was given. Torch shows a negative one as unsigned."""
    saved = getattr(node, "_saved_dim", None)
    axes = () if saved is None else saved if isinstance(saved, tuple) else (saved,)
    return [axis - (1 << 64) if axis >= 1 << 63 else axis for axis in axes]


def shape_of_result(node: Any) -> list[int]:
    """Of the first output of the node's operation. Empty for a nested tensor."""
    metadata = node._input_metadata[0]
    return [] if metadata.is_nested_tensor else list(metadata.shape)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor.retains_grad or tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# The rest of a training loop

NEXT_BATCH: tuple[type, str] = (_private("utils.data.dataloader._BaseDataLoaderIter"), "__next__")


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


# Frames that mean something

MODULE_CALL: CodeType = _private("nn.Module._call_impl").__code__
OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
CHECKPOINT_MODULES = ("torch.utils.checkpoint", "torch.distributed._composable.checkpoint_activation")
COMPILED_REGION_MODULE = "torch._dynamo.eval_frame"


def has_other_step_hooks(optimizer: Any) -> bool:
    """Besides the one global hook of each kind that is ours."""
    hooks = sys.modules[torch.optim.Optimizer.__module__]
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return len(hooks._global_optimizer_pre_hooks) > 1 or len(hooks._global_optimizer_post_hooks) > 1


def group_store() -> Any:
    """The key-value store that all ranks share."""
    return torch.distributed.distributed_c10d._get_default_store()


# Dynamo

_eval_frame = _private("_C._dynamo.eval_frame", COMPILE)
_HAS_SKIP_FLAG = hasattr(_eval_frame, "skip_code_recursive_flag")  # In torch 2.6, in place of strategies.
if not _HAS_SKIP_FLAG:
    _set_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy", COMPILE)
    _Strategy = _private("_C._dynamo.eval_frame._FrameExecStrategy", COMPILE)
    _Action = _private("_C._dynamo.eval_frame._FrameAction", COMPILE)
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


@contextmanager
def as_outside_dispatch(mode: Any) -> Iterator[None]:
    """Inside a mode's handler, brings back autograd and autocast. Torch then insists on a mode being there."""
    with torch.overrides.enable_reentrant_dispatch():
        push_mode(mode)
        try:
            yield
        finally:
            _pop(None)


# Running a call again

REWIND = "Rewinding"
LOSS: type = _private("nn.modules.loss._Loss", REWIND)
NORM: type = _private("nn.modules.batchnorm._NormBase", REWIND)
in_transform: Callable[[], bool] = _private("_C._are_functorch_transforms_active", REWIND)
_set_version = _private("_C._autograd._unsafe_set_version_counter", REWIND)
_map_only = _private("utils._pytree.tree_map_only", REWIND)
_private("autograd._is_checkpoint_valid", REWIND)
#: It makes the gradient with which a backward begins.
MAKE_GRADS = (torch.autograd, "_make_grads")
_private("autograd._make_grads", REWIND)
DDP_CALLS_MODULE = "_run_ddp_forward"
_private(f"nn.parallel.DistributedDataParallel.{DDP_CALLS_MODULE}", REWIND)
#: After these a device has no room for a rerun, or can run nothing at all.
DEVICE_ERRORS = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))


def set_version(tensor: Tensor, version: int) -> None:
    _set_version(*((tensor, version) if torch.__version__ < "2.7" else ((tensor,), (version,))))


def is_same_memory(tensor: Tensor, other: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return True
    ours, theirs = (
        (id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (tensor, other)
    )
    return ours == theirs


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    return _map_only(Tensor, function, values)


def persistent_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def has_saved_tensors_hooks() -> bool:
    """Older versions cannot tell."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is not None


@contextmanager
def backward_may_nest() -> Iterator[None]:
    """Reentrant checkpointing refuses to run in a backward that leaves `.grad` alone."""
    original = torch.autograd._is_checkpoint_valid
    torch.autograd._is_checkpoint_valid = lambda: True
    try:
        yield
    finally:
        torch.autograd._is_checkpoint_valid = original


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


#: The last that the dispatcher tries before a device's own kernel. Only factories have a kernel there.
LAST_KEY = "BackendSelect"


def redispatch_below_last_key(function: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    return function.redispatch(keys.remove(_DispatchKey.BackendSelect), *args, **kwargs)


def unregister(library: Any) -> None:
    library._destroy()
