"""The ways to watch. A monitor makes torch carry the hooks that its events need, and nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...tensors import torch_internals as internals
from ...tensors.references import allowing_swaps
from ..base.import_hooks import when_imported
from ..context import Context
from ..plan import Plan
from ..rewind.watcher import Watcher
from .assignments import watch_assignments, watch_new_parameters
from .backward import BackwardHooks
from .bookkeeping import hide_first_gradient, hide_profiler_ranges
from .devices.asserts import AssertHooks
from .devices.foreign_kernels import ForeignKernelHooks
from .dispatch import Mode
from .function_calls import FunctionCallHooks
from .grad_scaler import GradScalerHooks
from .loss_functions import watch_losses
from .module_calls import ModuleCallHooks
from .operations import Operations
from .optimizers import OptimizerHooks
from .patches import Function, Patches
from .profiler import hide_mode_from_profiler
from .threads import Threads
from .value_reads import watch_numbers, watch_reads

_RAN_EAGERLY = (
    "code under torch.compile runs eagerly while its operations are watched, and compiles again afterwards. "
    'To keep it compiled, use check "auto" with no condition on operations.'
)
_COMPILED_BEFORE = "a function that was compiled before watching began runs eagerly. Compile it again to keep it fast."


class Monitor:
    """Makes events. Each adds to those before it."""

    def follow(self, plan: Plan) -> None:
        """Starts, stops or adjusts its hooks."""
        raise NotImplementedError


class StepMonitor(Monitor):
    """Hooks on modules, backward, optimizers and GradScaler."""

    def __init__(self, context: Context, threads: Threads, operations: Operations, watcher: Watcher) -> None:
        self._optimizers = OptimizerHooks(context, threads, watcher)
        self._scaler = GradScalerHooks(context, self._optimizers)
        self._backward = BackwardHooks(context, watcher, operations.pending_births, self._scaler)
        self._modules = ModuleCallHooks(context, watcher)
        self._functions = FunctionCallHooks(context)
        self._for_training, self._for_modules = Patches(), Patches()

    def follow(self, plan: Plan) -> None:
        if not self._optimizers.is_running:
            _switch(self._for_training, plan.is_on, self._hook_training)
        self._functions.follow(plan)
        hears_modules = bool(plan.listeners["module_called"] or plan.listeners["module_returned"])
        _switch(self._for_modules, hears_modules or plan.keeps_calls or plan.keeps_step, self._modules.install)

    def _hook_training(self, patches: Patches) -> None:
        for hooks in (self._backward, self._optimizers, self._scaler):
            hooks.install(patches)
        patches.wrap(torch.utils, "swap_tensors", allowing_swaps)


class OpMonitor(Monitor):
    """Adds the dispatch mode, and hooks on the reads and assignments that it cannot see."""

    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._for_eager_runs = Patches()
        self.operations = Operations(context)
        self.threads = Threads(context, partial(Mode, context, self.operations))
        self._for_the_mode, self._for_reads, self._for_assignments = Patches(), Patches(), Patches()

    def follow(self, plan: Plan) -> None:
        context = self._context
        _switch(self._for_the_mode, plan.needs_mode, self._make_way_for_mode)
        _switch(self._for_reads, plan.needs_mode and plan.wants_harm, partial(watch_reads, context, self._watcher))
        _switch(self._for_eager_runs, plan.needs_mode and not plan.keeps_calls, partial(_run_eagerly, context, False))
        _switch(self._for_assignments, bool(plan.listeners["after_assignment"]), partial(watch_assignments, context))
        self.threads.greet_new_threads(plan.may_need_mode)
        for state in list(context.threads.by_ident.values()):
            state.until_detailed = 0

    def _make_way_for_mode(self, patches: Patches) -> None:
        context = self._context

        def around_exit(original: Function) -> Function:
            def leave_inference_mode(*args: Any) -> Any:
                result = original(*args)
                if not torch.compiler.is_compiling() and context.is_running():
                    internals.restore_dispatch_to_modes()
                return result

            return leave_inference_mode

        patches.wrap(torch.inference_mode, "__exit__", around_exit)
        hide_mode_from_profiler(patches)
        hide_profiler_ranges(patches)
        ForeignKernelHooks(context, self.operations).install(patches)


class CallMonitor(Monitor):
    """Takes the mode off again for calls, backward and updates, and keeps what is needed to run them under it."""

    def __init__(self, context: Context, watcher: Watcher) -> None:
        self._context, self._watcher = context, watcher
        self._patches = Patches()
        self._asserts = AssertHooks(context, watcher.before_assert)
        watcher.on_unwatched_device_call = self._asserts.install

    def follow(self, plan: Plan) -> None:
        _switch(self._patches, plan.keeps_calls, self._install)
        self._watcher.follow(plan)

    def _install(self, patches: Patches) -> None:
        watch_numbers(self._context, self._watcher, patches)
        watch_losses(self._context, self._watcher, patches)
        hide_first_gradient(self._context, patches)
        watch_new_parameters(self._context, self._watcher.callees, patches)
        patches.on_undo(self._asserts.remove)
        ModuleCallHooks(self._context, self._watcher).install_for_compiler(patches)
        # A function that was compiled before the engine began has no wrapper to take the mode off.
        _run_eagerly(self._context, True, patches)


def _run_eagerly(context: Context, only_under_the_mode: bool, patches: Patches) -> None:
    def say() -> None:
        is_old = only_under_the_mode and not context.plan.records_calls
        context.session.notice_for_good(_COMPILED_BEFORE if is_old else _RAN_EAGERLY)

    def take_stance() -> None:
        with context.faults:
            patches.on_undo(internals.EagerStance(say, only_under_the_mode).end)

    patches.on_undo(when_imported(internals.COMPILER_MODULE, take_stance))


def _switch(patches: Patches, wanted: bool, install: Callable[[Patches], None]) -> None:
    if wanted and not patches:
        install(patches)
    elif not wanted:
        patches.undo()
