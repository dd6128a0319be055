"""Keeping our work out of a profile."""

from collections.abc import Callable

import torch

from .names import PROFILER, private

record_for_profiler: Callable[[bool], None] = private("_C._autograd._enable_record_function", PROFILER)
is_profiling: Callable[[], bool] = private("_C._autograd._profiler_enabled", PROFILER)
private("autograd.profiler._set_is_profiler_enabled", PROFILER)
SWITCH_PROFILER = (torch.autograd.profiler, "_set_is_profiler_enabled")

#: These begin and end a range as its two operators do, but not by way of the dispatcher.
begin_range: Callable[[str], object] = private("_C._autograd._record_function_with_args_enter", PROFILER)
end_range: Callable[[object], None] = private("_C._autograd._record_function_with_args_exit", PROFILER)
#: The functions in C behind those operators.
RANGE_BEGINS = (private("ops.profiler._record_function_enter_new", PROFILER), "_op")
RANGE_ENDS = (private("ops.profiler._record_function_exit._RecordFunction", PROFILER), "_op")
RANGE_OPERATOR = "profiler::_record_function_enter_new"
