"""Which operations take the detailed path when nothing needs all of them.

Some checks hear each new stack once. Taking a stack for every operation would cost too much, so
the engine looks closely while stacks are new, and otherwise only now and then.
"""

from ..base.stacks import Stack
from ..context import Context
from ..ops.operation import Operation

#: A prime, so that it does not keep falling on the same operations of a loop.
_BETWEEN_GLANCES = 251
_AFTER_A_NEW_STACK = 32
_NEVER = 1 << 29


class Sampling:
    def __init__(self, context: Context) -> None:
        self._context = context

    def may_want(self, stack: Stack) -> bool:
        """False lets a forward operation go without `offer`, while all are detailed anyway."""
        for needs in self._context.plan.first_pass.values():  # noqa: SIM110 (a generator costs more than the test)
            if not stack.was_seen or needs.is_mid_statement():
                return True
        return False

    def offer(self, operation: Operation) -> None:
        """Shows the operation to those who want it, and decides when the thread's next one is looked at."""
        plan, state = self._context.plan, operation.state
        if plan.first_pass and operation.phase == "forward" and (following := self._count_wanted(operation.stack)):
            state.still_detailed = max(state.still_detailed, following)
            if operation.is_in(self._context.session.scope):
                plan.tell(plan.first_pass, "operation", operation)
        if plan.inspects_all or state.still_detailed > 0:
            state.still_detailed -= 1
            state.until_detailed = 0
        else:
            state.until_detailed = _BETWEEN_GLANCES if plan.first_pass else _NEVER

    def _count_wanted(self, stack: Stack) -> int:
        """How many more operations to look at. Zero if this one is not wanted either."""
        if not stack.was_seen:
            stack.was_seen = True
            return _AFTER_A_NEW_STACK
        # A statement can come to one stack many times, and its last operation is the one that matters.
        return int(any(each.is_mid_statement() for each in self._context.plan.first_pass.values()))
