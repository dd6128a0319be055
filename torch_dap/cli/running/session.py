"""One process's share of a run: its triggers, and what a hit does to it."""

import atexit
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from types import TracebackType
from typing import Any

from ...conditions import ConditionError, parse
from ...conditions.scope import ScopeSettings
from ...engine.base.hits import Hit, Trigger
from ...engine.base.stacks import without_our_frames
from ...engine.check import Check
from ...engine.checks.hints import Hints
from ...engine.core import Engine, get_engine
from ...trace.errors import TraceError
from ..status import FOUND, CommandError
from . import console
from .children import Children, follow_into_children
from .interrupts import Stop
from .markers import Markers
from .program import Program
from .rank_barrier import RankBarrier
from .stopping import Stopper
from .witness import NOTHING_WATCHED, Witness

#: torchrun ends every rank when one exits, so a rank that only received the value lets its maker speak first.
_SECONDS_FOR_THE_MAKER = 10

_current: "Session | None" = None


@dataclass
class RunSettings:
    conditions: list[str]
    scope: dict[str, Any]
    check: str
    keep_going: bool
    json_file: str | None
    warnings_file: str | None
    strict: bool
    ignored: list[str]
    listen: int | None
    record: dict[str, Any] | None
    record_failure: dict[str, Any] | None
    own_arguments: list[str] = field(default_factory=list)
    program_arguments: list[str] = field(default_factory=list)
    launcher: list[str] = field(default_factory=console.launcher)
    children: Children = field(default_factory=Children)

    def triggers(self, on_hit: Callable[[Hit], None]) -> list[Trigger]:
        triggers = [Trigger(parse(text), on_hit, stops_live=self.listen is not None) for text in self.conditions]
        return [*triggers, Trigger(None, on_hit, on_warnings=True)] if self.strict else triggers

    def start(self, engine: Engine, triggers: Sequence[Trigger]) -> None:
        """All that a notebook does as `run` does."""
        engine.ignored = frozenset(self.ignored)
        engine.check = self.check
        engine.set_scope(ScopeSettings.from_json(self.scope))
        engine.add(*triggers)
        engine.start()
        if self.record is not None:
            from ...trace.options import read_setting
            from ...trace.recording.recorder import Recorder

            engine.add_observer(Recorder(*read_setting(self.record)))
        if self.record_failure is not None:
            from ...trace.recording.failure import FailureRecorder

            engine.add_observer(FailureRecorder(**self.record_failure))


def join(settings: dict[str, Any] | str) -> None:
    """In a spawned worker, or in a command, which has the settings as text."""
    if _current is not None:
        return
    given = json.loads(settings) if isinstance(settings, str) else settings
    children = Children(**given.pop("children"))
    if isinstance(settings, str):
        children = replace(children, leader_pid=os.getpid(), starter_pid=children.leader_pid)
    session = Session(RunSettings(**given, children=children))
    session.start()
    session.start_as_child()


class _SafePoints(Check):
    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper

    def step_ended(self, step: int) -> None:
        if self._stopper.is_wanted:
            self._stopper.at_safe_point()


class Session:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._children = settings.children
        self._markers = Markers(self._children.folder)
        self._engine = get_engine()
        self._triggers = settings.triggers(self._on_hit)
        if settings.listen is None and settings.record is None and settings.record_failure is None:
            self._triggers = [replace(each, shows_values=False) for each in self._triggers]
        self._stopper = Stopper(self._children, (settings.record or {}).get("folder"), self._close)
        self._witness = Witness(self._on_first_sight)
        self._has_hit = False

    def start(self) -> None:
        global _current
        _current = self
        engine, settings = self._engine, self._settings
        engine.on_notice = lambda text: console.say(f"torch-dap: {text}")
        engine.on_warning = self._on_warning
        settings.start(engine, self._triggers)
        engine.add_observer(Hints(engine))
        engine.add_observer(_SafePoints(self._stopper))
        engine.add_observer(self._witness)
        atexit.register(self._drop_what_was_not_for_it)  # Runs just before the engine's own.
        engine.sync_thread(step_begins=True)
        follow_into_children(asdict(settings))
        self._stopper.start()
        self._report_uncaught_in_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._tell_root("joined"))

    def start_as_child(self) -> None:
        self._tell_root("joined")
        if self._children.is_leader:
            original = sys.excepthook

            def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
                traceback = without_our_frames(traceback)
                original(kind, error.with_traceback(traceback), traceback)
                self._report_uncaught(error)

            sys.excepthook = excepthook

    def run(self, program: Program) -> int:
        program.prepare()
        has_torch = importlib.util.find_spec("torch") is not None
        if not has_torch:
            console.say(f"torch-dap: {sys.executable} has no torch, so the program runs with nothing to watch.")
        try:
            self.start()
        except (ConditionError, TraceError) as error:
            raise CommandError(str(error)) from None
        barrier = self._join_barrier()
        ending = self._run_to_its_end(program)
        if self._children.is_root:
            if self._stopper.is_wanted:
                self._drop_what_was_not_for_it()
            atexit._run_exitfuncs()  # The interpreter would, but too late for a hit in one to set the status.
            has_failed = ending is not None and not (isinstance(ending, SystemExit) and not ending.code)
            child_had_hit = self._markers.first_line("hit")
            has_watched = self._witness.has_seen or self._markers.has("watched")
            self._close()
            if child_had_hit and has_failed and not (self._has_hit or isinstance(ending, Stop)):
                console.say("torch-dap: a child process had a hit. Its report is further up.")
                console.say(f"  {child_had_hit}")
            if has_torch and not (has_watched or has_failed or self._has_hit or child_had_hit):
                console.say(f"torch-dap: {NOTHING_WATCHED}")
            # Ctrl-C must end a shell's loop too, which goes by how the process died.
            if (self._has_hit or child_had_hit) and not isinstance(ending, KeyboardInterrupt):
                if barrier is not None and not has_failed:
                    console.flush_program_output()
                    barrier.wait()
                return FOUND
        if ending is not None:
            sys.excepthook = lambda *_: None  # It has been shown. The interpreter knows which ending goes with it.
            raise ending
        return 0

    def _close(self) -> None:
        self._engine.close_observers()
        if self._children.is_root:
            self._markers.remove()

    def _drop_what_was_not_for_it(self) -> None:
        """A launcher, a helper or a run that was cut short says nothing of steps and files that it never reached."""
        is_bystander = not self._witness.has_seen and (not self._children.is_root or self._markers.has("watched"))
        if is_bystander or self._stopper.is_wanted:
            self._engine.remove(*self._triggers)
            self._engine.set_scope(ScopeSettings())

    def _on_first_sight(self) -> None:
        if not self._children.is_root:
            self._tell_root("watched")

    def _tell_root(self, news: str, line: str = "") -> None:
        try:
            self._markers.post(news, line)
        except OSError as error:
            self._engine.notice(f"process {os.getpid()} cannot tell the run's first process of a hit: {error}")

    def _join_barrier(self) -> RankBarrier | None:
        try:
            return RankBarrier() if self._settings.keep_going or self._settings.listen is not None else None
        except OSError as error:
            self._engine.notice(f"after a hit this rank will not wait for the others to finish: {error.strerror}")
        return None

    def _run_to_its_end(self, program: Program) -> BaseException | None:
        """Returns the exception that gives the program's own exit status."""
        ending: BaseException | None = None
        try:
            program.run()
        except Stop as stop:
            self._stopper.want()
            ending = stop
        except SystemExit as error:
            ending = error
            if error.code:
                self._report_uncaught(error)
        except CommandError:
            raise
        except BaseException as error:
            ending = error
            if not (self._stopper.is_wanted and _only_wraps_a_stop(error)):
                error.__suppress_context__ |= isinstance(error.__context__, Stop)
                traceback = without_our_frames(error.__traceback__)
                self._engine.explain_exception(error, adds_note=True)
                sys.excepthook(type(error), error.with_traceback(traceback), traceback)
                self._report_uncaught(error)
        try:
            self._stopper.unwound()
            # The interpreter would do this next. A thread that is still working may yet have a hit.
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as interrupt:
            return interrupt
        return ending

    def _report_uncaught(self, error: BaseException) -> None:
        explanation = self._engine.explain_exception(error)
        if explanation and not explanation.was_shown:
            console.say(explanation)
        hit = self._engine.harm_of_uncaught(error)
        if hit is not None and not self._stopper.is_wanted:
            self._publish(hit)

    def _report_uncaught_in_threads(self) -> None:
        original = threading.excepthook

        def excepthook(arguments: Any) -> None:
            if not isinstance(arguments.exc_value, Stop):
                if isinstance(arguments.exc_value, Exception):
                    self._engine.explain_exception(arguments.exc_value, adds_note=True)
                original(arguments)
                if isinstance(arguments.exc_value, Exception):
                    self._report_uncaught(arguments.exc_value)

        threading.excepthook = excepthook

    def _on_hit(self, hit: Hit) -> None:
        settings = self._settings
        ends_job = not (settings.keep_going or hit.spares_job) and settings.listen is None
        if not self._stopper.is_wanted:
            if hit.received and not (settings.keep_going or hit.spares_job):
                for _ in range(10 * _SECONDS_FOR_THE_MAKER):  # In pieces, between which signal handlers can run.
                    time.sleep(0.1)
            self._publish(hit)
            if hit.spares_job and not settings.keep_going:
                console.say(f"torch-dap: the weights are sound, so the job goes on. It will exit with {FOUND}.")
        if settings.listen is not None:
            from ...agent.listen import wait_for_editor

            wait_for_editor(settings.listen, hit)
        elif ends_job:
            self._stopper.stop()

    def _publish(self, hit: Hit) -> None:
        settings = self._settings
        self._has_hit = True
        own_arguments = [*settings.launcher, *settings.own_arguments]
        console.report(hit.labelled, console.hint_for(hit, own_arguments, settings.program_arguments))
        if not self._children.is_root:
            self._tell_root("hit", hit.headline + (f"; it began at {hit.origin.place}" if hit.origin else ""))
        console.append_json(settings.json_file, hit.to_json(), self._engine.notice)
        self._engine.note_reported(hit)

    def _on_warning(self, warning: Hit) -> None:
        if not self._settings.strict:
            console.report(f"Warning {warning.labelled}", is_warning=True)
        console.append_json(self._settings.warnings_file, warning.to_warning_json(), self._engine.notice)


def _only_wraps_a_stop(error: BaseException) -> bool:
    """TorchScript replaces whatever is raised inside it, and some libraries wrap it."""
    return isinstance(error.__cause__, Stop) or (isinstance(error, RuntimeError) and "TorchScript" in str(error))
