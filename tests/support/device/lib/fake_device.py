"""An imitation accelerator, "fake". Import it before the first backward of the process; it cannot be unregistered.

It is a real PrivateUse1 back end, so autograd runs backward on one C++ thread for each of its two devices. Its kernels
are the CPU's, but some assert where those raise. A non_blocking copy to the host lands only at the next wait. It has no
NCCL or timing, and its second stream is only a name.
"""

import contextlib
import ctypes
import types

import torch
from build_fake_device import library

torch.utils.rename_privateuse1_backend("fake")
_module = types.ModuleType("torch.fake")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    device=lambda _: contextlib.nullcontext(),
    synchronize=lambda device=None: torch.accelerator.current_stream().synchronize(),
    is_current_stream_capturing=lambda: bool(_variable("capturing").value),
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch._register_device_module("fake", _module)
_native = ctypes.CDLL(library())
torch.utils.generate_methods_for_privateuse1_backend()
synchronize = _module.synchronize


def _batch_norm(x, weight, bias, mean, variance, *settings):
    """The fallback copies back only what a schema declares written, and this one's leaves out its statistics."""
    statistics = () if mean is None else (mean, variance)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, *settings)


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("native_batch_norm", _batch_norm, "PrivateUse1")


def _variable(name):
    return ctypes.c_long.in_dll(_native, name)


def syncs():
    """How often the host has waited: item, tolist, nonzero, a blocking copy in either direction."""
    return _variable("syncs").value


def joins():
    """How often a stream has been told to wait for another."""
    return _variable("joins").value


def kernels():
    return _variable("kernels").value


@contextlib.contextmanager
def _switched_on(name):
    _variable(name).value = 1
    try:
        yield
        if _variable(name).value == 2:
            raise RuntimeError("operation failed due to a previous error during capture")
    finally:
        _variable(name).value = 0


def fail_an_assert():
    """For a kernel to call in place of raising. It returns, and every later wait raises, as on CUDA."""
    _variable("dead").value = 1


def capturing():
    """A wait raises and spoils the capture. Unlike on CUDA, the kernels also run."""
    _native.forget_graph()
    return _switched_on("capturing")


class _Launcher:
    def capture_begin(self, **options):
        self._capture = capturing()
        self._capture.__enter__()

    def capture_end(self):
        self._capture.__exit__(None, None, None)

    def capture_end_pre(self):
        _Launcher.capture_end(self)

    def capture_end_post(self):
        pass

    def replay(self):
        _native.replay()


class Graph(torch.cuda.CUDAGraph, _Launcher):
    """torch's own Python class, over the imitation. A replay runs the last capture, and dispatches nothing."""

    def __new__(cls):
        return object.__new__(cls)

    def __init__(self):
        self._tracker, self._retained = None, types.SimpleNamespace(sync_before_fire=False)
        self._keep_graph = self._has_graph_exec = True
        self._capture_start_hooks = self._capture_end_hooks = self._replay_start_hooks = self._replay_end_hooks = {}


replay = _native.replay


def without_float64():
    """As on MPS."""
    return _switched_on("no_float64")


def dirty_memory():
    """New memory holds NaN, as a caching allocator's may."""
    return _switched_on("dirty")
