"""Follows statements through their passes, and keeps the last result of each.

Every statement's first pass is followed. Later ones cost as much, so they are followed only at the start of a run, and
after a model has been given a shape outside those that it had before.
"""

import os
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ....observations.journal import Journal, start_of_run
from ....observations.records import Finding, Link, Sighting, Warned
from ....observations.shapes import widened
from ...base.hits import Hit
from ...base.session import Session
from ...base.stacks import Author, Place, real_path
from ...check import EVENTS, STEP_EVENTS, Check, Hears, Needs
from ...plan import FIRST_STEPS
from . import results
from .results import Line, Position

if TYPE_CHECKING:
    from ...ops.operation import Operation
    from ...ops.training import ModuleCall

_FLUSH_SECONDS = 5.0
_MAX_MESSAGE = 2000
#: For so many operations every pass is followed.
_OPERATIONS_IN_FULL = 1024
#: A statement that runs more operations than this with no new stack is a loop, and is followed no further.
_MOST_AT_OLD_STACKS = 4096
_MOST_NEW_INPUTS = 32
_MOST_INPUTS_KEPT = 1024


@dataclass
class _Pass:
    is_first: bool
    position: Position | None
    #: The type and shape of each of its lines' latest result.
    latest: dict[Line, str] = field(default_factory=dict)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: By the first line of the statement.
        self.running: dict[Line, _Pass] = {}
        self.left_in_full = _OPERATIONS_IN_FULL
        self.left_at_old_stacks = _MOST_AT_OLD_STACKS
        #: The operations in full are for an input, and so end with its step.
        self.is_for_input = False


class Hints(Check):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._started = start_of_run()
        self._journal: Journal | None = None
        self.reset()

    def needs(self, step: int) -> Needs:
        events = {*EVENTS} - {"module_called"} if self._session.check == "step" else None
        return Needs(
            hears=Hears.NEW_STACKS, events=events, is_mid_statement=self._wants_old_stacks, skips_repeats=STEP_EVENTS
        )

    def reset(self) -> None:
        self._begun: set[Line] = set()
        #: Statements such as `history = train()`, of which a later operation is no new pass.
        self._spanning_steps: set[Line] = set()
        #: The range of the inputs that each class of model has had.
        self._inputs: dict[str, str] = {}
        self._inputs_seen: set[object] = set()
        self._new_inputs = 0
        self._thread = _ThreadState()

    def module_called(self, call: "ModuleCall") -> None:
        thread = self._thread
        if self._new_inputs < _MOST_NEW_INPUTS and self._has_new_input(call):
            self._new_inputs += 1
            thread.is_for_input |= thread.left_in_full <= 0
            thread.left_in_full, thread.left_at_old_stacks = _OPERATIONS_IN_FULL, _MOST_AT_OLD_STACKS
            call.state.until_detailed = 0
        if thread.running or thread.left_in_full > 0:
            call.wants_operations = True

    def operation(self, operation: "Operation") -> None:
        thread, journal = self._thread, self._journal_for(operation.stack.places)
        if Hints not in operation.stack.memo:
            operation.stack.memo[Hints], thread.left_at_old_stacks = True, _MOST_AT_OLD_STACKS
        lines = results.lines_computing(operation, journal)
        self._advance(lines)
        summaries: dict[int, str] = {}
        for line in lines:
            current = thread.running.get(results.statement_of(line))
            if current is None or not (shown := results.results_for(line, operation)):
                continue
            kind = current.latest[line] = results.kind_of(shown)
            if current.is_first:  # At once, since the program may stop here for good.
                summary = summaries[len(shown)] = summaries.get(len(shown)) or results.summary_of(shown, operation)
                sighting = Sighting(line[1], kind, summary, operation.name, operation.module, operation.step)
                journal.add_sighting(line[0], sighting)
        if journal.seconds_unsaved > _FLUSH_SECONDS:
            self.flush()

    def operation_failed(self, operation: "Operation", error: Exception) -> None:
        self._thread.running = {}

    def operations_missed(self) -> None:
        self._thread.running = {}

    def step_ended(self, step: int) -> None:
        thread = self._thread
        if thread.running:
            self._spanning_steps |= self._end_passes_left()
            thread.running = {}
        if thread.is_for_input or step + 1 == FIRST_STEPS:
            thread.left_in_full, thread.is_for_input = 0, False
        self.flush()

    def finish(self) -> None:
        self._end_passes_left()

    def hit(self, hit: Hit) -> None:
        self._end_passes_left()
        # The program may end here, in the middle of these.
        self._thread.running = {line: each for line, each in self._thread.running.items() if each.is_first}
        conditions = [trigger.condition for trigger in hit.triggers if trigger.condition]
        did_harm = any(condition.event == "harm" for condition in conditions)
        if did_harm or any(condition.needs_birth for condition in conditions):
            self._note(hit, did_harm=did_harm)
        self.flush()

    def warning(self, warning: Hit) -> None:
        if (place := warning.origin.place if warning.origin else warning.at) is None:
            return
        journal = self._journal_for(warning.origin.stack if warning.origin else ())
        links = (Link(label, real_path(other.file), other.line) for label, other in warning.related)
        related = tuple(link for link in links if journal.text_of(link.file, link.line) is not None)
        warned = Warned(place.line, warning.rule or warning.condition, warning.message[:_MAX_MESSAGE], related)
        journal.add_warning(real_path(place.file), warned)
        self.flush()

    def close(self) -> None:
        self.flush()

    def flush(self) -> None:
        """Writes what is new. A folder that cannot be written costs one message."""
        if self._journal is None or not self._journal.has_news or self._journal.process != os.getpid():
            return
        try:
            self._journal.save(self._session.rank)
        except (OSError, RuntimeError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self._session.notice(f"the editor will show no hints from this run: the cache folder failed ({reason})")

    def _wants_old_stacks(self) -> bool:
        """Asked for each operation, in or out of scope, for as long as it holds."""
        thread = self._thread
        thread.left_in_full -= 1
        thread.left_at_old_stacks -= 1
        if thread.left_at_old_stacks < 0:
            thread.running = {}
        return bool(thread.running) or thread.left_in_full > 0

    def _has_new_input(self, call: "ModuleCall") -> bool:
        from ....tensors.summary import type_and_shape
        from ...ops.table import tensors_in

        values = [*call.args, *call.kwargs.values()]
        given = list(tensors_in([list(value.values()) if isinstance(value, dict) else value for value in values]))
        model = type(call.module).__qualname__
        key = (model, *((each.dtype, each.is_nested or each.shape) for each in given))
        if key in self._inputs_seen:
            return False
        if len(self._inputs_seen) < _MOST_INPUTS_KEPT:
            self._inputs_seen.add(key)
        kind = ", ".join(map(type_and_shape, given))
        known = self._inputs.setdefault(model, kind)
        self._inputs[model] = known if kind == known else widened(known, kind)
        return self._inputs[model] != known

    def _advance(self, lines: list[Line]) -> None:
        """A pass lasts until the thread runs an operation outside the statement, or the statement begins again."""
        thread = self._thread
        positions = results.positions() if thread.left_in_full > 0 else {}
        ended, running = thread.running, {}
        for statement, line in {results.statement_of(line): line for line in lines}.items():
            position, current = positions.get(line), ended.get(statement)
            restarts = current and position and current.position and position.restarts(current.position)
            if current and not (restarts and results.may_restart(line)):
                current.position, running[statement] = position, ended.pop(statement)
            elif statement not in self._begun or (thread.left_in_full > 0 and statement not in self._spanning_steps):
                running[statement] = _Pass(statement not in self._begun, position)
                self._begun.add(statement)
        thread.running = running
        for each in ended.values():
            self._end(each)

    def _end_passes_left(self) -> set[Line]:
        """Ends those of the statements that the thread is no longer in, and returns the others."""
        running = self._thread.running
        if running:
            files = {path for path, _ in running}
            for left in running.keys() - {results.statement_of(at) for at in results.positions() if at[0] in files}:
                self._end(running.pop(left))
        return set(running)

    def _end(self, ended: _Pass) -> None:
        if self._journal is not None and self._journal.process == os.getpid() and not ended.is_first:
            for (path, line), kind in ended.latest.items():
                self._journal.widen_sighting(path, line, kind)

    def _journal_for(self, stack: tuple[Place, ...]) -> Journal:
        # A forked child must neither write its parent's file nor wait for its parent's lock.
        if self._journal is None or self._journal.process != os.getpid():
            program = next((real_path(place.file) for place in reversed(stack) if place.author is Author.USER), "")
            self._journal = Journal(self._started, program)
        return self._journal

    def _note(self, hit: Hit, *, did_harm: bool) -> None:
        if (origin := hit.origin) is None:
            return
        journal = self._journal_for(origin.stack)
        can_link = hit.at and journal.text_of(real_path(hit.at.file), hit.at.line) is not None
        at_file, at_line = (real_path(hit.at.file), hit.at.line) if hit.at and can_link else (None, None)
        message = hit.message[:_MAX_MESSAGE]
        finding = Finding(origin.line, message, did_harm, origin.op, origin.phase, origin.address, at_file, at_line)
        journal.add_finding(real_path(origin.file), finding)
