"""The step counter."""

import weakref
from collections.abc import Callable


class Clock:
    def __init__(self, on_step_ended: Callable[[int], None]) -> None:
        self._on_step_ended = on_step_ended
        self._paused_at: object = None
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self._leader: Callable[[], object] = lambda: None
        self._is_manual = self._was_told_since_pause = False
        #: The count was carried over from an earlier guard, on a guess that this is the same loop.
        self._is_borrowed = False

    def optimizer_stepped(self, optimizer: object) -> None:
        """Only the first optimizer to step counts. If it is dropped, as between folds, the next one takes over."""
        if self._is_manual:
            return
        if self._is_borrowed and self._leader() is not optimizer:
            self.reset()
        self._is_borrowed = False
        if self._leader() is None:
            self._leader = weakref.ref(optimizer)
        if self._leader() is optimizer:
            self._move_to(self.step + 1)

    def is_led_by(self, optimizer: object) -> bool:
        return not self._is_manual and self._leader() is optimizer

    def advance_untold(self) -> int:
        """For the leader's step, where the caller does all that follows from it. Returns the step that has ended."""
        self._is_borrowed = False
        self.step += 1
        return self.step - 1

    def told(self) -> None:
        """From the first call on, the step is the number of calls, whatever an optimizer had counted before."""
        following = self.step + 1 if self._is_manual else 1
        self._is_manual = self._was_told_since_pause = True
        if following != self.step:
            self._move_to(following)

    def resume(self, place: object, is_same_guard: bool) -> bool:
        """An outermost guard begins at this place. True when it goes on with the loop of the one before."""
        before, self._paused_at = self._paused_at, place
        if is_same_guard or self._was_told_since_pause:
            return True
        self._is_borrowed = place == before and (self._leader() is not None or self._is_manual)
        return self._is_borrowed

    def borrow(self) -> None:
        """The count goes on only if the next optimizer to step is the one that has been counting."""
        self._is_borrowed = self._leader() is not None

    def pause(self, ended_well: bool) -> None:
        self._was_told_since_pause = False
        if not ended_well:
            self._paused_at = None

    def _move_to(self, step: int) -> None:
        ended, self.step = self.step, step
        self._on_step_ended(ended)
