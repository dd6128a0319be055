"""Tests whose answers are still on a device. They are read together, so that the host waits once in a step."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...tensors import devices
from ..context import Context
from ..ops.finite import can_be_nonfinite, measure, memory_of, read, sums_of
from .calls import KeptCall

_MOST_TESTS = 1024
#: More tensors than this are tested by one operation.
_FEW = 4
#: So many flags are those of gradients, whose streams backward has joined.
_MANY = 8
_LEAST_BYTES = 64 << 20
#: Of the most memory that the job has used. A step that holds more is so long that a wait costs it nothing.
_SHARE_OF_MEMORY = 0.03

#: Given the values of its flags.
Answer = Callable[[list[float]], None]
#: Flags, and their copy on the host.
Sent = tuple[list[Tensor], Tensor]


class PendingTests:
    """One thread's, in the order in which the program ran."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.tests: list[tuple[list[Tensor], Answer, bool]] = []
        #: The `id`s of the storages on the host that waiting operations have filled.
        self.on_host: set[int] = set()
        #: A waiting operation acts on a value that is known to be non-finite.
        self.is_alarming = False
        self._alarmed_in = -math.inf
        self._readers: dict[int, list[tuple[KeptCall, Tensor]]] = {}
        self._streams = devices.Streams()
        self._bytes = 0
        self._most_bytes = _LEAST_BYTES

    def add(self, flags: list[Tensor], answer: Answer, holds: list[Tensor], always: bool = False) -> None:
        """A flag is a scalar that is non-finite when something is wrong. Unless one is, only `always` is answered."""
        self.tests.append((flags, answer, always))
        for device in {flag.device for flag in flags} if len(flags) < _MANY else (flags[0].device, flags[-1].device):
            self._streams.note(device)
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in holds)

    def protect(self, call: KeptCall) -> None:
        """Its inputs are copied before an operation overwrites them, as the next batch does in a staging buffer."""
        for tensor in call.inputs:
            if (memory := memory_of(tensor)) is not None:
                self._readers.setdefault(id(memory.untyped_storage()), []).append((call, tensor))

    def before_write(self, target: Tensor) -> None:
        if self._readers and (memory := memory_of(target)) is not None:
            for call, tensor in self._readers.pop(id(memory.untyped_storage()), ()):
                call.preserve(tensor)
                self._bytes += tensor.numel() * tensor.element_size()

    @property
    def was_just_alarmed(self) -> bool:
        """In this step or the one before. What becomes of a bad value then depends on the order of events."""
        return self._context.session.step - self._alarmed_in <= 1

    @property
    def is_overfull(self) -> bool:
        """So full that it cannot wait for the next call or backward."""
        return self._bytes > 2 * self._most_bytes or len(self.tests) > 2 * _MOST_TESTS

    def settle_if_full(self) -> None:
        if self._bytes > self._most_bytes:
            self._most_bytes = max(_LEAST_BYTES, int(_SHARE_OF_MEMORY * _peak_memory()))
        if self._bytes > self._most_bytes or len(self.tests) > _MOST_TESTS:
            self.settle()

    def send_ahead(self, device: torch.device) -> Sent | None:
        """Just before the program waits for this device. That wait then brings the flags, and `settle` needs none."""
        flags = [flag for own, _, _ in self.tests for flag in own if flag.device == device]
        if not flags or devices.has_failed:
            return None
        self._streams.join()
        return flags, torch.stack(flags).to("cpu", non_blocking=True)

    def settle(self, sent: Sent | None = None) -> None:
        """Call it outside any shield, since it may run calls again. It raises the error of a device that has failed."""
        if not self.tests:
            return
        tests, is_alarming, values, lost = self.tests, self.is_alarming, None, None
        self.forget()
        if devices.has_failed:
            return
        with self._context.shield():
            try:
                self._streams.join()
                values = read_flags([flag for flags, _, _ in tests for flag in flags], sent)
            except RuntimeError as error:
                if not devices.note_failure(lost := error):
                    raise
        if lost and devices.has_failed:
            raise lost.with_traceback(None)
        if values is None:
            return
        # -Inf alone is a mask, until it reaches a loss or a gradient.
        is_alarming = is_alarming or any(not value < math.inf for value in values)
        remaining = iter(values)
        answers = [(answer, always, [next(remaining) for _ in flags]) for flags, answer, always in tests]
        is_alarming = is_alarming or any(always and -math.inf in own for _, always, own in answers)
        if is_alarming:
            self._alarmed_in = self._context.session.step
        for answer, always, own in answers:
            if always or is_alarming:
                with self._context.faults:
                    answer(own)

    def forget(self) -> None:
        self.tests, self.is_alarming, self._bytes = [], False, 0
        self.on_host, self._readers = set(), {}


def flags_of(tensors: list[Tensor]) -> list[Tensor]:
    return measure(tensors) if len(tensors) > _FEW else sums_of(tensors)


def flags_of_results(results: list[Tensor], used: Collection[torch.device]) -> list[Tensor]:
    """Of a call that used these devices. One on the host may not have landed, so it is summed later."""
    on_host = [each for each in results if each.is_cpu and can_be_nonfinite(each)] if used else []
    if not on_host:
        return flags_of(results)
    waits = [torch.zeros((), device=device) for device in used]
    return [*flags_of([each for each in results if not each.is_cpu]), *waits, *(each.detach() for each in on_host)]


def read_flags(flags: Sequence[Tensor], sent: Sent | None = None) -> list[float]:
    """Those on the host come last, when all copies have landed."""
    values = dict(zip(map(id, sent[0]), sent[1].tolist(), strict=True)) if sent else {}
    on_devices = [flag for flag in flags if not flag.is_cpu and id(flag) not in values]
    if not values and len(on_devices) in (0, len(flags)):
        return read(flags)
    values.update(zip(map(id, on_devices), read(on_devices), strict=True))
    return [values[id(flag)] if id(flag) in values else sum(read(sums_of([flag]))) for flag in flags]


def _peak_memory() -> int:
    device: Any = torch.accelerator.current_accelerator()
    most = getattr(torch.get_device_module(device), "max_memory_allocated", None) if device else None
    return int(most()) if most else 0
