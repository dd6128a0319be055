"""The engine as front ends see it. It holds what they ask for, and touches torch only once the program has."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..conditions import ConditionError, ops
from ..conditions.scope import ScopeSettings
from .base.hits import Hit, Origin, Target, Trigger
from .base.import_hooks import when_imported
from .base.muting import Muting
from .base.scope import Scope
from .base.session import Session
from .base.unmatched import unreached_steps
from .check import Check
from .checks.errors.notes import Help
from .checks.watches.named_targets import NamedTarget
from .plan import Plan

if TYPE_CHECKING:
    from .rewind.failed_step import FailedStep
    from .runtime import Runtime


@cache
def get_engine() -> "Engine":
    """The one engine of this process."""
    return Engine()


class Engine(Session):
    """The session, with the wiring that keeps the plan and the monitors true to it."""

    def __init__(self) -> None:
        super().__init__(self._step_ended)
        self.plan = Plan(self, (), self._check_failed)
        self.replan = self._replan
        #: Called when threads other than the calling one should call `sync_thread`.
        self.on_arming_change: Callable[[], None] = lambda: None
        #: Set by a debugger, so that `guard` stops there instead of raising.
        self.on_guard_hit: Callable[[Hit], None] | None = None
        #: The checks that front ends have added. One that raises is reported and removed.
        self.observers: tuple[Check, ...] = ()
        self._started = False
        self._runtime: Runtime | None = None
        self._cancel_wait: Callable[[], None] | None = None
        self._lock = threading.RLock()
        self._finishes_at_exit = self._is_a_fork = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @property
    def is_idle(self) -> bool:
        return not (self._started or self.triggers or self.observers)

    @property
    def is_started(self) -> bool:
        """Whether a front end watches the whole program, and so concludes it."""
        return self._started

    def start(self) -> None:
        """Counts steps from now on, with or without triggers."""
        self._started = True
        self._finish_at_exit()
        self._replan()

    def stop(self) -> None:
        """Undoes `start`, and removes every observer and trigger but those of running guards."""
        self._started = False
        self.close_observers()
        self.remove(*(trigger for trigger in self.triggers if not trigger.is_guard))

    def reset(self) -> None:
        super().reset()
        if self._runtime:
            self._runtime.context.history.clear()
            self._runtime.context.update_counts.clear()
            self._runtime.context.modules.reset()
        with self.muting:
            self.plan.tell(self._checks(), "reset")
        self._replan()

    def conclude(self) -> None:
        """The program, or its outermost guard, has come to its end, so checks can say what they were waiting to."""
        if self._runtime:
            self._runtime.settle()
        with self.muting:
            self.plan.emit("finish")

    def finish(self) -> None:
        """The process is ending."""
        multiprocessing = sys.modules.get("multiprocessing")
        if not self._is_a_fork:  # Which has a copy of all that its parent was waiting to say.
            self.conclude()
        if not (multiprocessing and multiprocessing.parent_process()):  # A worker never sees the model.
            self.report_unmatched(self.triggers, self.scope)
            for sentence in unreached_steps(self.triggers, self.scope, self.step):
                self.notice(sentence)
        if self._started and not self._is_a_fork and (summary := self.warning_summary()):
            self.notice(summary)
        self.close_observers()

    def offer_waiting(self, triggers: Sequence[Trigger]) -> None:
        """They will not see the step, so a bad loss or gradient that still waits for it is a hit for them."""
        if self._runtime:
            self._runtime.offer_waiting(triggers)

    def report_unmatched(self, triggers: Sequence[Trigger], scope: Scope) -> None:
        if self._runtime:
            self._runtime.report_unmatched(triggers, scope)

    def add(self, *triggers: Trigger) -> None:
        self.replace((), triggers)

    def remove(self, *triggers: Trigger) -> None:
        self.replace(triggers, ())

    def replace(self, old: Iterable[Trigger], new: Iterable[Trigger]) -> None:
        old, new = set(old), tuple(new)
        for trigger in new:
            self._vet(trigger)
            for twin in self.triggers:  # An editor that joins a run must not repeat what the run has just said.
                if (twin.text, twin.line) == (trigger.text, trigger.line) and not (twin.is_guard or trigger.is_guard):
                    trigger.spoken |= twin.spoken
        with self._lock:
            self.triggers = (*(trigger for trigger in self.triggers if trigger not in old), *new)
        self._replan()

    def set_scope(self, settings: ScopeSettings) -> None:
        self.scope = Scope(settings)
        for warning in filter(None, (ops.warning(ops.canonical(name)) for name in settings.exclude_ops)):
            self.notice(warning)
        self._replan()

    def add_observer(self, observer: Check) -> None:
        with self._lock:
            self.observers = (*self.observers, observer)
        self._finish_at_exit()
        self._replan()

    def remove_observer(self, observer: Check) -> None:
        with self._lock:
            if observer not in self.observers:
                return
            self.observers = tuple(other for other in self.observers if other is not observer)
        self._replan()
        with self.muting:
            self.plan.tell((observer,), "close")

    def close_observers(self) -> None:
        for observer in self.observers:
            self.remove_observer(observer)

    def muted(self) -> Muting:
        """Hides this thread's operations and reads, which are then the debugger's own."""
        return self.muting

    def when_torch_loads(self, callback: Callable[[], None]) -> Callable[[], None]:
        def shielded() -> None:
            try:
                callback()
            except Exception as error:
                self.fault(error, "some tensor features are off")

        return when_imported("torch", shielded)

    def sync_thread(self, step_begins: bool = False) -> bool:
        """Pushes or pops the mode for the calling thread. False when that is not safe here: try again later."""
        self.signals.keep_out(not self.is_idle)
        return self._runtime is None or self._runtime.sync_thread(step_begins)

    def thread_in_sync(self, ident: int) -> bool:
        return self._runtime is None or self._runtime.threads.in_sync(ident)

    def target_of(self, value: object, label: str, is_running: bool = False) -> Target:
        """What a watch on a tensor or module follows. Raises ValueError for anything else."""
        return self._loaded().targets.of(value, label, is_running)

    def grad_target_of(self, tensor: object, label: str) -> Target:
        return self._loaded().targets.grad_of(tensor, label)

    def target_named(self, lasting_name: str) -> Target:
        return NamedTarget(lasting_name)

    def origin_of(self, tensor: Any) -> Origin | None:
        """Where the tensor's NaN or Inf began, if it has one and that is known."""
        return self._runtime.origin_of(tensor) if self._runtime else None

    def can_go_back(self, hit: Hit) -> bool:
        """Whether its origin lies in a call that the calling thread, which has stopped at it, can run again."""
        return bool(self._runtime and hit.origin and self._runtime.going_back.can_go_back(hit.origin))

    def go_back(self, hit: Hit, arrive: Callable[[Hit], None]) -> bool:
        """Runs that call again, and calls back at the origin's operation. False if that did not recur."""
        return bool(hit.origin and self._loaded().going_back.go_back(hit.origin, arrive))

    def frame_of_origin(self, hit: Hit) -> FrameType | None:
        """The frame that ran its origin's line, if that still has its variables."""
        return self._runtime.going_back.frame_of(hit.origin, hit.frame) if self._runtime and hit.origin else None

    def module_path(self, module: Any, frame: FrameType) -> str | None:
        return self._runtime.context.modules.path_from(module, frame) if self._runtime else None

    def models(self) -> list[Any]:
        """The modules that have run outermost, the largest first."""
        return self._runtime.context.modules.roots() if self._runtime else []

    def explain_exception(self, error: BaseException, adds_note: bool = False) -> Help | None:
        """What the tensors behind an exception looked like, and where they came from."""
        return self._runtime.explain_exception(error, adds_note) if self._runtime else None

    def harm_of_uncaught(self, error: BaseException) -> Hit | None:
        """The hit, if the program raised this on finding a NaN. Its frames are dead, so `on_hit` is not called."""
        return self._runtime.harm_of_uncaught(error) if self._runtime else None

    def failed_step(self) -> "FailedStep | None":
        """This thread's step so far, if a check has asked for it to be kept."""
        return self._runtime.failed_step() if self._runtime else None

    def note_reported(self, hit: Hit) -> None:
        """A front end calls it once the user has the report."""
        self.plan.emit("reported", hit)

    def _vet(self, trigger: Trigger) -> None:
        if (trigger.check or self.check) == "step" and trigger.event in ("operation", "write"):
            raise ConditionError(
                "check 'step' sees no operations, so it takes only harm, grad_norm and change, or loss; use check 'op'",
                1,
                trigger.text,
            )
        for warning in trigger.condition.warnings if trigger.condition else ():
            self.notice(warning)

    def _replan(self) -> None:
        with self._lock:
            before = self.plan
            self._update_plan()
            begins_to_wait = not (self._runtime or self.is_idle or self._cancel_wait)
            if begins_to_wait:
                self._cancel_wait = lambda: None
        if begins_to_wait:
            is_late = "torch" in sys.modules
            self._cancel_wait = self.when_torch_loads(lambda: self._load(is_late))
        elif self.is_idle and self._cancel_wait and not self._runtime:
            self._cancel_wait()
            self._cancel_wait = None
        if self._runtime and before.watching is not self.plan.watching:
            self.on_arming_change()

    def _update_plan(self) -> None:
        self.plan = Plan(self, () if self.is_idle else self._checks(), self._check_failed)
        if self._runtime:
            self._runtime.adopt(self.plan)

    def _checks(self) -> tuple[Check, ...]:
        return (*(self._runtime.checks if self._runtime else ()), *self.observers)

    def _load(self, is_late: bool) -> None:
        from .runtime import Runtime

        runtime = Runtime.make(self, self.plan, is_late)
        if runtime is None:
            return
        with self._lock:
            self._runtime, self.has_torch = runtime, True
            self._update_plan()
        if not is_late:
            runtime.sync_thread(step_begins=True)
            if self.plan.needs_mode and threading.active_count() > 1:
                self.on_arming_change()

    def _loaded(self) -> "Runtime":
        if self._runtime is None:
            raise ValueError("there are no tensors to watch until the program has imported torch")
        return self._runtime

    def _step_ended(self, step: int) -> None:
        if self._runtime:
            self._runtime.end_step()
        with self.muting:
            self.plan.emit("step_ended", step)
        if not self.plan.holds_in(self.step):
            self._replan()
        if self._runtime:
            self._runtime.begin_step()

    def _check_failed(self, check: Check, error: Exception) -> None:
        if check in self.observers:
            self.fault(error, f"{type(check).__name__} is switched off")
            self.remove_observer(check)
        else:
            self.fault(error)

    def _finish_at_exit(self) -> None:
        if not self._finishes_at_exit:
            self._finishes_at_exit = True
            atexit.register(self.finish)
            # Its children leave by `os._exit`, and clear their inherited finalizers before they begin.
            when_imported("multiprocessing.util", self._close_observers_in_children)

    def _close_observers_in_children(self) -> None:
        util = sys.modules["multiprocessing.util"]
        util.register_after_fork(self, lambda engine: util.Finalize(None, engine.close_observers, exitpriority=0))

    def _after_fork(self) -> None:
        self._is_a_fork = True
        self._lock = threading.RLock()
        self.muting.keep_only_this_thread()
        if self._runtime:
            self._runtime.context.threads.after_fork()
