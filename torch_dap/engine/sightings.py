"""Notes what each line of the user's code computes in its first pass, for the language server."""

import os
import re
import threading
import time
import tokenize
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..observations import cache
from ..observations.records import Finding, Observations, Sighting, SourceRecord, fingerprints_of
from .core import get_engine
from .hits import Hit
from .observers import Observer
from .stacks import Author, Place, real_path

if TYPE_CHECKING:
    from .operation import Operation

# Workers inherit it, and so do not take their parent's file for that of an earlier run.
_STARTED_VARIABLE = "TORCH_DAP_RUN_STARTED"
_FLUSH_SECONDS = 5.0
# Together these keep the file under `cache.MAX_BYTES`.
_MAX_SOURCE_LINES = 200_000
_MAX_SIGHTINGS = 10_000
_MAX_FINDINGS = 100
_MAX_MESSAGE = 2000

_BARE_CALL = re.compile(r"\s*[\w.]+\(")
# What these compute is not the value of the line that called them.
_HOUSEKEEPING = ("__init__", "_make_grads", "zero_grad", "load_state_dict", "_apply", "apply", "_clip_grads_with_norm_")


class Sightings(Observer):
    first_pass_only = True

    def __init__(self) -> None:
        self._started = _start_of_run()
        self._begin_process()

    def operation(self, operation: "Operation") -> None:
        if operation.phase != "forward" or not operation.subjects:
            return
        with self._lock_of_process():
            self._program = self._program or _entry_file(operation.stack.places)
            lines = list(self._lines_computing(operation))
            if not lines:
                return
            kind, summary = _describe(operation)
            for record, line in lines:
                self._sighting_count += line not in record.sightings
                record.sightings[line] = Sighting(line, kind, summary, operation.name, operation.module, operation.step)
            self._rank, self._is_dirty = operation.rank, True
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def step_ended(self, step: int) -> None:
        self.flush()

    def harm(self, hit: Hit) -> None:
        self._note(hit, did_harm=True)
        self.flush()

    def hit(self, hit: Hit) -> None:
        conditions = [trigger.condition for trigger in hit.triggers if trigger.condition]
        did_harm = any(condition.event == "harm" for condition in conditions)
        if did_harm or any(condition.needs_birth for condition in conditions):
            self._note(hit, did_harm=did_harm)
        self.flush()

    def close(self) -> None:
        self.flush()

    def flush(self) -> None:
        """Writes what is new. A folder that cannot be written costs one message."""
        if not self._is_dirty:
            return
        with self._lock_of_process():
            if not self._is_dirty:
                return
            self._is_dirty, self._flushed = False, time.monotonic()
            try:
                self._file = self._file or cache.OwnFile(cache.folder(), self._program)
                self._file.write(Observations(self._started, time.time(), self._rank, self._records))
            except (OSError, RuntimeError) as error:  # The second is for a user with no home folder.
                reason = error.strerror if isinstance(error, OSError) else error
                get_engine().notice(f"the editor will show no hints from this run: the cache folder failed ({reason})")

    def _begin_process(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._file: cache.OwnFile | None = None
        self._program = ""
        self._rank = 0
        self._records: dict[str, SourceRecord] = {}
        self._texts: dict[str, list[str]] = {}
        self._sighting_count = 0
        self._is_dirty = False
        self._flushed = time.monotonic()

    def _lock_of_process(self) -> threading.RLock:
        # A forked child must neither write its parent's file nor wait for its parent's threads.
        if self._process != os.getpid():
            self._begin_process()
        return self._lock

    def _lines_computing(self, operation: "Operation") -> Iterator[tuple[SourceRecord, int]]:
        """The user's lines on the stack for which this result may be the last that they compute."""
        callee: Place | None = None
        for place in operation.stack.places:
            record = self._record_of(place.file, place.line) if place.author is Author.USER else None
            if record and self._is_first_pass(record, place.line, operation.step):
                calls_own_code = callee is not None and callee.author is not Author.TORCH
                if not (calls_own_code and _BARE_CALL.match(self._texts[real_path(place.file)][place.line - 1])):
                    yield record, place.line
            if place.function in _HOUSEKEEPING and place.python_module != "torch.autograd.function":
                return
            callee = place

    def _is_first_pass(self, record: SourceRecord, line: int, step: int) -> bool:
        # A branch first taken in a later step comes without the operations after it, which were seen before.
        earlier = record.sightings.get(line)
        return earlier.step == step if earlier else self._sighting_count < _MAX_SIGHTINGS

    def _note(self, hit: Hit, *, did_harm: bool) -> None:
        origin, at = hit.origin, hit.at
        if origin is None:
            return
        with self._lock_of_process():
            record = self._record_of(origin.file, origin.line)
            if record is None or sum(len(each.findings) for each in self._records.values()) >= _MAX_FINDINGS:
                return
            earlier = record.findings.get(origin.line)
            if earlier and (earlier.did_harm or not did_harm):
                return
            at = at if at and self._record_of(at.file, at.line) else None
            message = hit.message[:_MAX_MESSAGE]
            at_file, at_line = (real_path(at.file), at.line) if at else (None, None)
            record.findings[origin.line] = Finding(origin.line, message, did_harm, origin.address, at_file, at_line)
            self._rank, self._is_dirty = hit.rank, True

    def _record_of(self, file: str, line: int) -> SourceRecord | None:
        path = real_path(file)
        if path not in self._texts:
            lines = _lines_that_ran(path, self._started)
            fits = len(lines) + sum(map(len, self._texts.values())) <= _MAX_SOURCE_LINES
            self._texts[path] = lines if fits else []
            if self._texts[path]:
                self._records[path] = SourceRecord(fingerprints_of(lines))
        return self._records[path] if 0 < line <= len(self._texts[path]) else None


def _start_of_run() -> float:
    inherited = os.environ.get(_STARTED_VARIABLE, "")
    if not inherited.isdecimal():
        inherited = os.environ[_STARTED_VARIABLE] = str(time.time_ns())
    return int(inherited) / 1e9


def _entry_file(places: tuple[Place, ...]) -> str:
    return next((real_path(place.file) for place in reversed(places) if place.author is Author.USER), "")


def _lines_that_ran(path: str, started: float) -> list[str]:
    """None at all for code with no file, or whose file was saved again after the run began."""
    try:
        if started < os.path.getmtime(path) <= time.time() or not os.path.isfile(path):
            return []
        with tokenize.open(path) as file:
            return file.read().split("\n")
    except (OSError, ValueError, SyntaxError):
        return []


def _describe(operation: "Operation") -> tuple[str, str]:
    from ..tensors.summary import summarize, type_and_shape

    subject = operation.subjects[0]
    kind = type_and_shape(subject.t)
    return kind, summarize(subject.t, subject.statistics) if subject.has_values else f"{kind} no values"
