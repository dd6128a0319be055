"""What the engine knows of each thread."""

import multiprocessing
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...tensors import torch_internals as internals
from ...tensors.torch_internals import mode_count, next_sequence_number, push_plain_mode
from ..base.hits import Trigger, serials
from ..base.stacks import Site
from .call_sites import MADE_IN_BACKWARD, ForwardSites, Numbering, forward_of, is_ordinary
from .spans import Spans


class ThreadState(Numbering):
    """Autograd's own threads use that of the thread that called `backward`."""

    def __init__(self, is_new: bool) -> None:
        super().__init__()
        self.ident = threading.get_ident()
        #: The same, or None from when one of autograd's threads joins in until backward returns.
        self.sole_thread: int | None = self.ident
        self.thread = threading.current_thread()
        self.serial = next(serials) if is_new else 0
        self.mode: Any = None
        #: The mode, while it is off the thread for the length of one call.
        self.paused_mode: Any = None
        self._stand_in: Any = None
        self.pushed_in_inference = False
        #: Operations so far in this step, and whether they have been counted from its start.
        self.count = 0
        self.counted_from_start = False
        #: The count when backward began, and the thread that ran its first operation.
        self.count_at_backward, self.backward_thread = 0, self.ident
        #: Operations until one takes the detailed path, and how many more should after the last new stack.
        self.until_detailed = 0
        self.still_detailed = 0
        self.backward_frame: FrameType | None = None
        #: The sites of the frame that it called, by instruction.
        self.backward_sites: dict[int, Site] = {}
        self.in_optimizer = False
        #: The `Update` whose closure is running.
        self.closure_of: Any = None
        #: Cheap watching's own: all that it keeps for this thread, the call that is running, and the rerun.
        self.calls: Any = None
        self.call: Any = None
        self.rerun: Any = None
        self.spans = Spans()
        #: The step so far, where a failure is to be recorded.
        self.log: Any = None
        #: Operations on a device are tested later, so that nothing waits for it.
        self.defers = False

    @property
    def name(self) -> str | None:
        """What follows `@` in an address. None for the main thread of the main process."""
        worker = torch.utils.data.get_worker_info()
        process = multiprocessing.current_process().name if multiprocessing.parent_process() else None
        names = [f"worker-{worker.id}" if worker else process]
        if self.thread is not threading.main_thread():
            names.append(self.thread.name)
        return "/".join(filter(None, names)) or None

    def is_subject_to(self, trigger: Trigger) -> bool:
        if trigger.thread is None or trigger.thread in (self.ident, threading.get_ident()):
            return True
        return trigger.is_guard and self.serial > trigger.serial

    def put_mode_on(self, mode: Any) -> None:
        self.mode = mode
        _put_at_bottom(mode)

    def take_mode_off(self) -> None:
        _take_off(self.mode)
        self.mode = None

    def pause(self) -> None:
        mode, self.paused_mode, self.mode = self.mode, self.mode, None
        _take_off(mode)
        self._stand_in = mode and mode.stand_in()
        if self._stand_in is not None:
            _put_at_bottom(self._stand_in)

    def end_pause(self) -> bool:
        """True if its operations were counted all the same."""
        stand_in, self._stand_in, self.paused_mode = self._stand_in, None, None
        if stand_in is not None:
            _take_off(stand_in)
        return stand_in is not None

    def resume(self) -> None:
        """Addresses are unknown from here on, if operations have gone uncounted."""
        mode, self.paused_mode = self.paused_mode, None
        was_counted = self._stand_in is not None and self.end_pause()
        if self.mode is None and mode is not None:
            self.mode = mode
            (_put_at_bottom if mode_count() else push_plain_mode)(mode)
            self.sequence_number = next_sequence_number()
            self.counted_from_start &= was_counted

    def lift_mode(self) -> list[Any]:
        """For autograd's threads, which share this state. The caller pushes back what is returned."""
        is_alone = internals.mode_count() == 1 and internals.mode_at(0) is (self.mode or self.paused_mode)
        return internals.pop_modes() if is_alone else []


def _put_at_bottom(mode: Any) -> None:
    """The program's own modes pop whatever is on top when they end."""
    for each in (mode, *internals.pop_modes()):
        internals.push_mode(each)


def _take_off(mode: Any) -> None:
    for each in internals.pop_modes():
        if each is not mode:
            internals.push_mode(each)


class Inside(threading.local):
    """Asked at every call of a module, so it is quicker to reach than the thread's state."""

    #: On the short way, the call itself stands for True.
    is_inside: Any = False


class _ThreadEnd:
    """Lives in a thread's locals, to take the mode off as the thread ends.

    Left on, the mode is freed by a C++ destructor that needs the interpreter, and that aborts the process if
    Python is shutting down by then.
    """

    def __init__(self, state: ThreadState, on_end: Callable[[ThreadState], None]) -> None:
        self.state = state
        self._on_end = on_end

    def __del__(self, get_ident: Callable[[], int] = threading.get_ident, ending: Any = sys.is_finalizing) -> None:
        if get_ident() == self.state.ident and not ending():
            self._on_end(self.state)


class ThreadStates:
    def __init__(self) -> None:
        self._local = threading.local()
        self.inside = Inside()
        self.by_ident: dict[int, ThreadState] = {}
        self.autograd_threads: dict[int, Numbering] = {}
        #: A graph made in a worker thread, as under DataParallel, can outlive it.
        self._orphaned_sites: deque[ForwardSites] = deque(maxlen=8)

    def current(self, is_new: bool = False) -> ThreadState:
        inherited = getattr(internals.mode_at(0), "thread_state", None) if internals.mode_count() else None
        if isinstance(inherited, ThreadState):
            return inherited
        if not hasattr(self._local, "end"):
            callers = (each for each in list(self.by_ident.values()) if each.backward_frame)
            if internals.in_backward() and (caller := next(callers, None)):
                return caller
            state = self.by_ident[threading.get_ident()] = ThreadState(is_new)
            self._local.end = _ThreadEnd(state, self._end)
        return self._local.end.state  # type: ignore[no-any-return]

    def forward_of(self, node: Any, first: ThreadState) -> tuple[Site, str] | None:
        """The site and name of the operation that made a node. Of several with its number, the newest is likeliest."""
        if self.autograd_threads and MADE_IN_BACKWARD in node.metadata:
            here = self.autograd_threads.get(threading.get_ident(), first)
            makers = (here, *list(self.autograd_threads.values()), first)
            return forward_of(node, [maker.forward_sites for maker in makers if maker.forward_sites])
        ring = first.forward_sites if len(self.by_ident) == 1 and not self._orphaned_sites else None
        if ring and is_ordinary(node.__class__) and (found := ring.get(internals.sequence_number_of(node))):
            return found
        states = [first, *(state for state in list(self.by_ident.values()) if state is not first)]
        rings = [*(state.forward_sites for state in states if state.forward_sites), *reversed(self._orphaned_sites)]
        number = internals.sequence_number_of(node)
        return forward_of(node, sorted(rings, key=lambda ring: -ring.time_of(number)))

    def begin_step(self) -> None:
        for state in list(self.by_ident.values()):
            state.count, state.counted_from_start = 0, True
            if state.forward_sites:
                state.forward_sites.begin_step(state.sequence_number)

    def after_fork(self) -> None:
        state = self.by_ident.get(threading.get_ident())
        self.by_ident = {}
        if state is not None:
            self.by_ident[state.ident] = state
            state.log = None
            state.thread, state.count, state.counted_from_start = threading.current_thread(), 0, True

    def _end(self, state: ThreadState) -> None:
        if state.mode is not None:
            state.take_mode_off()
        self.by_ident.pop(state.ident, None)
        if state.forward_sites:
            self._orphaned_sites.append(state.forward_sites)
