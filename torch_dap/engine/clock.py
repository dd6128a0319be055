"""The step counter."""

import weakref
from collections.abc import Callable


class Clock:
    def __init__(self, on_step_ended: Callable[[int], None]) -> None:
        self.step = 0
        self._on_step_ended = on_step_ended
        self._leader: Callable[[], object] = lambda: None
        self._is_manual = False
        #: Whether `torch_dap.step()` has been called since a front end last cleared this.
        self.was_told = False

    def optimizer_stepped(self, optimizer: object) -> None:
        """Only the first optimizer to step counts. If it is dropped, as between folds, the next one takes over."""
        if self._is_manual:
            return
        if self._leader() is None:
            self._leader = weakref.ref(optimizer)
        if self._leader() is optimizer:
            self._move_to(self.step + 1)

    def is_led_by(self, optimizer: object) -> bool:
        return not self._is_manual and self._leader() is optimizer

    def told(self) -> None:
        """From the first call on, the step is the number of calls, whatever an optimizer had counted before."""
        following = self.step + 1 if self._is_manual else 1
        self._is_manual = self.was_told = True
        if following != self.step:
            self._move_to(following)

    def reset(self) -> None:
        self.step = 0
        self._leader = lambda: None
        self._is_manual = False

    def _move_to(self, step: int) -> None:
        ended, self.step = self.step, step
        self._on_step_ended(ended)
