"""Keeping our work out of a profile."""

from collections.abc import Callable

import torch

from .names import PROFILER, private

record_for_profiler: Callable[[bool], None] = private("_C._autograd._enable_record_function", PROFILER)
is_profiling: Callable[[], bool] = private("_C._autograd._profiler_enabled", PROFILER)
private("autograd.profiler._set_is_profiler_enabled", PROFILER)
SWITCH_PROFILER = (torch.autograd.profiler, "_set_is_profiler_enabled")
