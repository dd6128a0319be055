"""The one interface of everything that listens to the program. It is used before the program imports torch."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Protocol

from .base.hits import Hit
from .base.scope import Scope

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from .ops.custom_functions import CustomFunction
    from .ops.operation import Operation
    from .ops.thread_state import ThreadState
    from .ops.training import Backward, ModuleCall, Uncaught, Unexplained, Update


class Requires(IntEnum):
    """What must be watched for a check's sake, from the cheapest."""

    HOOKS = 0
    #: The origin of each non-finite value that does harm.
    ORIGINS = 1
    #: Each birth of a non-finite value, as it happens.
    BIRTHS = 2
    OPERATIONS = 3


class Hears(Enum):
    """Which of the operations that are watched, for whoever's sake, a check is given as `operation`."""

    NONE = "none"
    #: Forward operations at a call stack that has not been seen before, which costs next to nothing.
    NEW_STACKS = "new stacks"
    ALL = "all"


class Scanner(Protocol):
    """Reads every result anyway, as the recorder does, and so spares the engine its own scan."""

    scope: Scope | None
    #: For operations with one tensor as their output. It gets the thread's state, the `OpInfo`, arguments, keyword
    #: arguments, result, site key, start and duration. True stands for a `scan` that returned True.
    fast_path: Callable[..., bool] | None

    def scan(self, operation: "Operation") -> bool:
        """Comes in place of `Check.operation`, before births are known. True says that all outputs are finite."""


#: A class or module, and the name of a function in it.
FunctionName = tuple[object, str]


@dataclass(eq=False)
class FunctionCall:
    """An outermost call of a function that some check has asked for. A method's `self` is its first argument."""

    function: FunctionName
    #: A check that uses up a generator among the arguments puts an equal one in its place.
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


@dataclass(frozen=True)
class Needs:
    requires: Requires = Requires.HOOKS
    hears: Hears = Hears.NONE
    #: The names of the events that it wants. None means all for which it has a method.
    events: Collection[str] | None = None
    #: The functions whose calls send `function_called` and `function_returned`.
    functions: Collection[FunctionName] = ()
    #: Events whose handlers run no operation and report nothing, and so need no shield.
    unshielded: Collection[str] = ()
    #: Of `STEP_EVENTS`, those that it can do without after the first steps, where they repeat an earlier one.
    #: A backward or an update is left out only on the host.
    skips_repeats: Collection[str] = ()
    #: Whether harm must be looked for.
    harm: bool = False
    #: The step in which it is asked again. None means only when triggers or settings change.
    until: int | None = None
    #: A later step may require more than hooks, so threads that start now must be prepared.
    may_require_more: bool = False
    #: Whether `Engine.failed_step` will be asked for.
    keeps_step: bool = False
    scanner: Scanner | None = None
    #: The scanner leaves its results on a device, and can do without births, so watching may stay cheap beside it.
    defers: bool = False
    #: With `Hears.NEW_STACKS`: true while it needs the calling thread's operations at old stacks too.
    is_mid_statement: Callable[[], bool] = lambda: False


class Check:
    """Override what you need. Events come from any of the program's threads, and what a check runs is not watched.

    Keep no tensor, and no event, past the step. A fault in a check is reported and the program goes on.
    """

    #: Replaces the session's scope.
    scope: Scope | None = None
    #: Hears each event after the checks that front ends add, so that a trace has the event before its hit.
    comes_last = False

    def needs(self, step: int) -> Needs:
        return Needs()

    def reset(self) -> None:
        """Forget all that earlier steps showed."""

    def close(self) -> None:
        """Called once, on removal or when the process ends. A forked child closes its own copy."""

    # An operation's events, in their order. A healthy operation sends none unless a check hears it.

    def before_write(self, operation: "Operation") -> None:
        """Comes for most in-place operations, so it runs without a shield: take one to read a tensor."""

    def before_operation(self, operation: "Operation") -> None:
        """For one that writes and is suspect, and for all while a check that has this method requires them."""

    def suspect_operation(self, operation: "Operation") -> None:
        """It has returned, and may have met or made a non-finite value. Sets `new` on the outputs that are births."""

    def operation(self, operation: "Operation") -> None:
        """As `Needs.hears` asks."""

    def birth(self, operation: "Operation") -> None:
        """`new_nan` or `new_inf` holds. In backward this waits for the node, and comes only if its results kept it."""

    def after_operation(self, operation: "Operation") -> None:
        """The time to report hits on it."""

    def operation_failed(self, operation: "Operation", error: Exception) -> None:
        pass

    def before_custom_function(self, operation: "CustomFunction") -> None:
        """The forward or backward of an `autograd.Function`, while operations are watched."""

    def after_custom_function(self, operation: "CustomFunction") -> None:
        """Sets `is_suspect` to have the events from `suspect_operation` on sent for it."""

    def pointer_taken(self, state: "ThreadState", tensor: "Tensor") -> None:
        """`data_ptr` is called, as for the launch of a kernel. It comes while any storage is marked."""

    def graph_replayed(self, state: "ThreadState", stepped: "list[Optimizer]") -> None:
        """With the optimizers whose steps were captured in it. They send no other event."""

    def operations_missed(self) -> None:
        """The mode is off, so what is known of tensors' values goes stale."""

    # The rest of a step

    def module_called(self, call: "ModuleCall") -> None:
        pass

    def module_returned(self, call: "ModuleCall") -> None:
        pass

    def function_called(self, call: FunctionCall) -> None:
        """Also comes for the functions that other checks have asked for."""

    def function_returned(self, call: FunctionCall) -> None:
        pass

    def before_backward(self, backward: "Backward") -> None:
        pass

    def after_backward(self, backward: "Backward") -> None:
        pass

    def backward_failed(self, backward: "Backward", error: BaseException) -> None:
        pass

    def before_update(self, update: "Update") -> None:
        pass

    def after_update(self, update: "Update") -> None:
        pass

    def scale_updated(self, state: "ThreadState", skips_in_a_row: int, scale: float) -> None:
        """GradScaler's `update` has returned."""

    def value_read(self, state: "ThreadState", tensor: "Tensor", how: str) -> None:
        """A read that dispatches no operation. It comes while any storage is marked or any check hears all."""

    def detached(self, tensor: "Tensor") -> None:
        """By `detach` or `.data`, which count as no operation. Torch also detaches the results that it saves."""

    def before_assignment(self, state: "ThreadState") -> None:
        """Of a tensor's `data` or `grad`, or of a tensor or module as a module's attribute."""

    def after_assignment(self, state: "ThreadState") -> None:
        pass

    def exception(self, uncaught: "Uncaught") -> None:
        pass

    def step_ended(self, step: int) -> None:
        """The next is this one plus 1, or 1 after the first `torch_dap.step()`. It runs without a shield."""

    def finish(self) -> None:
        """The program, or its outermost guard, has ended. A guard in a loop ends often. It runs without a shield."""

    # Cheap watching, in which calls, backward and updates run without the mode

    def reproduced(self, real: "Tensor", again: "Tensor", note: str | None) -> None:
        """What is known of `again` holds for `real`. `note` is for the report, and None where no rerun was needed."""

    def unexplained(self, results: "Unexplained") -> None:
        pass

    def settled(self, event: "Backward | Update") -> None:
        """The device has now shown that the results of this earlier event are not all finite."""

    def failed_again(self, error: BaseException, again: Exception) -> None:
        """The rerun of what raised `error` unwatched has raised the same."""

    # What other checks have found

    def harm(self, hit: Hit) -> None:
        """What a plain `harm` would report, once a step for each origin line, whether or not a trigger asks."""

    def warning(self, warning: Hit) -> None:
        """It is about to be said, for the first time for its rule and line."""

    def hit(self, hit: Hit) -> None:
        """A trigger is about to be called, which may stop or end the program."""

    def reported(self, hit: Hit) -> None:
        """The user has been told of it, and the program has not gone on. The time for work that takes long."""


EVENTS = tuple(
    name for name, member in vars(Check).items() if callable(member) and name not in ("needs", "reset", "close")
)
UPDATE_EVENTS = ("before_update", "after_update")
STEP_EVENTS = ("module_called", "before_backward", "after_backward", *UPDATE_EVENTS)
