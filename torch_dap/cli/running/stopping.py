"""Ending a program after a hit, at least as safely as an uncaught exception would.

A stop is first *wanted*. It is raised at once where that is safe. Otherwise it waits for the end of a training step,
or for the main thread to be interrupted when nothing is being written. A thread in each process sees to that.
"""

import _thread
import atexit
import math
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from ...engine.base.import_hooks import running_distributed
from ..status import FOUND
from . import console
from .activity import Activity, flush_files, is_waiting, is_within, program_threads, some_thread_saves
from .children import Children, end_workers, is_daemon
from .interrupts import Interrupts, MainStop, Stop, no_signals
from .markers import Markers
from .patience import Patience
from .rank_barrier import torchrun_folder
from .saving import frames_from, is_saving, module_of

_TICK = 0.1
#: Until some process has a hit. Each look takes the interpreter from the program, which costs it 0.4 ms.
_IDLE_TICK = 0.5
#: A checkpoint is often several files and a rename, so a save counts as going on for this long afterwards.
_SECONDS_AFTER_A_SAVE = 0.5
#: A file that is open and has not changed for this long is taken to be a log, which unwinding will flush.
_SECONDS_AFTER_A_WRITE = 5.0


class Stopper:
    def __init__(self, children: Children, trace_folder: str | None, before_exit: Callable[[], None]) -> None:
        self._children, self._trace_folder, self._before_exit = children, trace_folder, before_exit
        self._markers = Markers(children.folder)
        #: Shared with the other ranks too, where torchrun has started a run for each.
        self._machine = Markers(os.path.join(folder, "torch-dap")) if (folder := torchrun_folder()) else self._markers
        self._interrupts = Interrupts(self._on_interrupt)
        self._reset()

    def _reset(self) -> None:
        self.is_wanted = self._was_raised = self._has_unwound = False
        #: False in a worker that had no hit itself: it may be the one that saves.
        self._may_interrupt = False
        self._in_flight: Callable[[], Stop | None] = lambda: None
        self._activity = Activity(self._trace_folder)
        self._patience = Patience(self._activity)
        self._saved_at = self._wanted_at = -math.inf
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unanswered = 0
        self._has_ended_workers = self._handles_an_error = False

    def start(self) -> None:
        self._interrupts.listen()
        self._watch()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._reset()
        self._watch()

    def _watch(self) -> None:
        # Not a `threading.Thread`, which the program could count, join or wait for.
        with no_signals():
            _thread.start_new_thread(self._keep_watch, (time.sleep,))

    # Called in the program's threads

    def stop(self) -> None:
        """For a hit in the calling thread. Returns if the thread must first finish something."""
        self.want()
        is_main = threading.current_thread() is threading.main_thread()
        if is_saving(sys._getframe()) or sys.exception() is not None:  # Its own error must be seen, and handled.
            self._saved_at = time.monotonic()
        elif not is_main:
            self._interrupt_if_safe()
            raise Stop
        elif not (self._has_unwound or self._in_flight()):
            raise self._main_stop()

    def at_safe_point(self) -> None:
        """No save goes on across a training step."""
        if threading.current_thread() is not threading.main_thread():
            raise Stop
        if not (self._has_unwound or self._in_flight()):
            raise self._main_stop()

    def unwound(self) -> None:
        """The main thread has left the program. Other threads and exit handlers are still to finish."""
        had_unwound, self._has_unwound = self._has_unwound, True
        if had_unwound or not self.is_wanted:
            return
        self._interrupts.close()
        if self._children.is_leader:
            flush_files()
        elif (stop := self._in_flight()) is not None:
            traceback.clear_frames(stop.__traceback__)  # Closes the files that they hold.
        self._wait_for_other_processes()
        while some_thread_saves() or time.monotonic() - self._saved_at < _SECONDS_AFTER_A_SAVE:
            time.sleep(_TICK)
        if not self._children.is_leader:
            self._hand_over_to_leader()

    def want(self, may_interrupt: bool = True) -> None:
        self._may_interrupt |= may_interrupt
        if self.is_wanted:
            return
        self._patience.renew()
        self.is_wanted, self._wanted_at = True, time.monotonic()
        self._wake_ups.put(None)
        if self._children.is_leader:
            if self._markers.exist():
                self._post(self._markers, "stop")
            if self._children.starter_pid is not None and running_distributed():
                self._post(self._markers, "rank-stopped", self._children.starter_pid)
        if self._has_company():
            self._post(self._machine, "ending", 0)
        util = sys.modules.get("multiprocessing.util")
        if util is not None and not self._children.is_leader:
            util.Finalize(None, self.unwound, exitpriority=sys.maxsize)
        else:
            try:
                threading._register_atexit(self.unwound)  # type: ignore[attr-defined]
            except RuntimeError:  # It is too late for that.
                self._has_unwound = True

    def _main_stop(self) -> Stop:
        stop = MainStop()
        self._in_flight = weakref.ref(stop)
        if not self._was_raised:
            self._wait_for_other_processes()  # Unwinding ends a pool's workers.
        self._was_raised = True
        # Lightning kills its first rank, in the middle of whatever, when a rank that it started fails.
        starter = self._children.starter_pid
        if starter is not None and running_distributed() and self._markers.has(f"stop.{starter}"):
            stop.code = 0
        if not self._children.is_leader and is_daemon():  # A DataLoader raises in its parent at any other status.
            stop.code = 0
        self._interrupts.listen()
        return stop

    def _has_company(self) -> bool:
        return self._machine is not self._markers or self._markers.exist()

    def _wait_for_other_processes(self) -> None:
        if self._has_company():
            # For them to notice, and say that they are saving.
            time.sleep(max(0.0, self._wanted_at + _IDLE_TICK - time.monotonic()) + 3 * _TICK)
            while self._machine.is_held_by_another("saving"):
                time.sleep(_TICK)

    def _hand_over_to_leader(self) -> None:
        """A worker that left first would be reported as dead, by an exception in the middle of whatever."""
        parent = os.getppid()
        self._post(self._markers, "stop")
        while os.getppid() == parent and not self._markers.has(f"unwinding.{self._children.leader_pid}"):
            time.sleep(_TICK / 2)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._unanswered = 0
        if self._has_unwound or self._in_flight() or not self._may_interrupt or _is_past_the_program(frame):
            return
        self._handles_an_error = sys.exception() is not None
        # A stop that was dropped comes again at once.
        if self._was_raised or (not self._handles_an_error and self._is_safe_to_interrupt(frame)):
            raise self._main_stop()

    def _is_safe_to_interrupt(self, frame: FrameType | None) -> bool:
        if some_thread_saves() or is_saving(frame) or time.monotonic() - self._saved_at < _SECONDS_AFTER_A_SAVE:
            return False
        if is_within(frame, "multiprocessing.resource_sharer", "subprocess"):
            return False  # The first would make a worker print a traceback, and the second would kill a command.
        return is_waiting(frame) or self._activity.seconds_since_a_write() > _SECONDS_AFTER_A_WRITE

    def _interrupt_if_safe(self) -> None:
        if self._is_safe_to_interrupt(program_threads().get(threading.main_thread())):
            self._unanswered += 1
            self._interrupts.send()

    def _post(self, markers: Markers, name: str, pid: int | None = None) -> None:
        try:
            markers.post(f"{name}.{self._children.leader_pid if pid is None else pid}")
        except OSError as error:
            console.say(f"torch-dap: cannot tell the run's other processes of the hit: {error}")

    # In our own thread

    def _keep_watch(self, sleep: Callable[[float], None]) -> None:
        """A program's tests may replace `time.sleep`."""
        while True:
            if self.is_wanted or self._machine.has("ending.0"):
                sleep(_TICK)
                with suppress(OSError):  # The run's first process has ended, and taken the markers with it.
                    self._tick()
            else:
                with suppress(queue.Empty):
                    self._wake_ups.get(timeout=_IDLE_TICK)

    def _tick(self) -> None:
        leader, is_leader = self._children.leader_pid, self._children.is_leader
        if some_thread_saves():
            self._saved_at = time.monotonic()
        if self._has_company():
            self._machine.hold("saving", time.monotonic() - self._saved_at < _SECONDS_AFTER_A_SAVE)
        is_a_rank_s_parent = is_leader and running_distributed() and self._markers.has(f"rank-stopped.{leader}")
        if is_a_rank_s_parent or self._markers.has(f"stop.{leader}"):
            self.want(may_interrupt=is_leader)
        if not self.is_wanted:
            return
        is_unwinding = self._has_unwound or (self._was_raised and self._in_flight() is not None)
        if self._may_interrupt and not (is_unwinding or self._in_flight()):
            self._interrupt_if_safe()
        if not is_leader:
            is_over = self._patience.is_over(is_leader=False, is_deaf=False)
            self._markers.hold(f"working.{leader}", not (is_over or is_daemon()))
            if is_over and self._may_interrupt:  # Its own `finally` block is stuck.
                self._post(self._markers, "stop")
            return
        if (is_unwinding or self._handles_an_error) and self._markers.exist():
            self._post(self._markers, "unwinding")
        is_deaf = self._unanswered > 1 and not is_unwinding
        if self._machine.is_held_by_another("saving") or not (is_unwinding or is_deaf):
            self._patience.renew()
        if self._patience.is_over(True, is_deaf) and not self._markers.is_held_by_another(f"working.{leader}"):
            self._give_up()

    def _give_up(self) -> None:
        if not self._has_ended_workers:  # That may be all that the program waits for.
            console.say("torch-dap: since the hit the program has only waited, so its files are flushed and it ends.")
            self._has_ended_workers = True
            if end_workers():
                self._patience.renew()
                return
        try:
            flush_files()
            atexit._run_exitfuncs()
            self._before_exit()
            flush_files(finish_archives=True)
            console.flush_program_output()
        finally:
            os._exit(FOUND)


def _is_past_the_program(frame: FrameType | None) -> bool:
    """The stop has been caught by what runs the program, or the program has ended by itself."""
    if frame is None or (module_of(frame), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
        return True
    return any((module_of(each), each.f_code.co_name) == ("threading", "_shutdown") for each in frames_from(frame))
