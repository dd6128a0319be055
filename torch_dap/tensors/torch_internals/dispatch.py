"""Dispatch modes, dispatch keys and operators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.compiler import is_compiling

from . import older_torch
from .names import private

_mode_base = private("utils._python_dispatch.TorchDispatchMode")
mode_count: Callable[[], int] = private("_C._len_torch_dispatch_stack")
mode_at: Callable[[int], Any] = private("_C._get_dispatch_stack_at")
_push = private("_C._push_on_torch_dispatch_stack")
_pop = private("_C._pop_torch_dispatch_stack")
_set_mode = private("_C._set_dispatch_mode")
_key_is_included = private("_C._dispatch_tls_is_dispatch_key_included")
_key_is_excluded = private("_C._dispatch_tls_is_dispatch_key_excluded")
_include_key = private("_C._dispatch_tls_set_dispatch_key_included")
_DispatchKey = private("_C.DispatchKey")
without_torch_function = private("_C.DisableTorchFunction")
with_torch_function = private("_C._EnableTorchFunction")
has_function_mode: Callable[[], bool] = private("_C._is_torch_function_mode_enabled")
_excluded_keys = private("_C._dispatch_tls_local_exclude_set")
_included_keys = private("_C._dispatch_tls_local_include_set")
_force_keys = private("_C._ForceDispatchKeyGuard")
_KeySet = private("_C.DispatchKeySet")
pop_mode: Callable[[None], Any] = _pop
push_plain_mode: Callable[[Any], None] = _push
tracing_state: Callable[[], Any] = private("_C._get_tracing_state")
_set_tracing_state = private("_C._set_tracing_state")
_without_functorch = private("_C._DisableFuncTorch")
_without_autocast = private("_C._DisableAutocast")
_OpOverload = private("_ops.OpOverload")
set_grad_enabled: Callable[[bool], None] = private("_C._set_grad_enabled")
_AS_IT_IS = nullcontext()


class DispatchMode(_mode_base if isinstance(_mode_base, type) else object):  # type: ignore[misc]
    """A mode that compilers may ignore. Its handler must be hidden from Dynamo with `hide_from_compiler`."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(_mode_base, "supports_higher_order_operators"):
            older_torch.give_rules_to(cls, private("_ops.HigherOrderOperator"))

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


@contextmanager
def as_outside_dispatch(mode: Any) -> Iterator[None]:
    """Inside a mode's handler, brings back autograd and autocast. Torch then insists on a mode being there."""
    with torch.overrides.enable_reentrant_dispatch():
        push_mode(mode)
        try:
            yield
        finally:
            _pop(None)


#: The last that the dispatcher tries before a device's own kernel. Only factories have a kernel there.
LAST_KEY = "BackendSelect"


def redispatch_below_last_key(function: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    return function.redispatch(keys.remove(_DispatchKey.BackendSelect), *args, **kwargs)


def unregister(library: Any) -> None:
    library._destroy()
