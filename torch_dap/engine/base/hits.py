"""What front ends ask the engine to look out for, and what it hands back."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from ...conditions import Condition
from . import source
from .scope import Scope
from .stacks import Place, Stack, real_path


@dataclass(frozen=True)
class Operand:
    """An input or output of an operation. `value` is None where only the summary was kept."""

    name: str
    summary: str
    value: object = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Origin:
    """The operation to blame. For one in backward, `file`, `line` and `stack` are those of its forward."""

    file: str
    line: int
    op: str
    phase: str
    module: str | None
    address: str | None
    #: Why it made a non-finite value, in plain words; empty when it made none.
    cause: str = ""
    stack: tuple[Place, ...] = field(default=(), repr=False)
    inputs: tuple[Operand, ...] = field(default=(), repr=False)
    outputs: tuple[Operand, ...] = field(default=(), repr=False)

    @property
    def place(self) -> Place:
        return Place(self.file, self.line)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("file", "line", "op", "phase", "module", "address")}


@dataclass(frozen=True)
class History:
    """The steps before a hit. Each value comes after its step."""

    losses: tuple[tuple[int, float], ...]
    gradient_norms: tuple[tuple[int, float], ...]
    #: The parameter whose gradient was the first to grow and stay high, and the step in which it did.
    first_to_grow: str | None = None
    growing_since: int | None = None


@dataclass(eq=False)
class Hit:
    """One event that met a condition. The fields up to `rewound` are plain data."""

    condition: str
    #: The whole report, as plain text. Its first line stands alone.
    message: str
    step: int
    rank: int
    at: Place | None
    origin: Origin | None
    #: Of the tensor that met the condition or did the harm.
    nan_count: int = 0
    inf_count: int = 0
    first_indices: tuple[tuple[int, ...], ...] = ()

    #: For a warning, the name of its rule.
    rule: str | None = None
    #: Other places that bear on it, each after a label.
    related: tuple[tuple[str, Place], ...] = ()

    #: The origin was found by running a call again.
    rewound: bool = False
    history: History | None = field(default=None, repr=False)
    #: The optimizer's own count, where it is not `step`.
    optimizer_step: int | None = field(default=None, repr=False)

    #: Where too little was watched, the `steps` setting with which a rerun finds the line.
    rerun_steps: str | None = field(default=None, repr=False)
    #: The value was made by another rank, which will have more to say.
    received: bool = field(default=False, repr=False)
    #: The program is training on sound weights, which are worth more than an early end.
    spares_job: bool = field(default=False, repr=False)
    #: For checks that hear of harm: its line has been reported before, and is reported again for doing worse.
    is_worse: bool = field(default=False, repr=False)
    #: For them too: the address of the operation that did the harm, whose one hit this is.
    during: str | None = field(default=None, repr=False)
    #: What it has added to its trigger's `spoken`.
    speaks_for: object = field(default=None, repr=False)
    #: Every trigger that accepted this event; the first one was called.
    triggers: "tuple[Trigger, ...]" = field(default=(), repr=False)
    #: The live frame of `at`, while the callback runs. Under autograd's own threads it is the frame of the
    #: thread that waits in `backward`, and `frame_thread` is that thread's ident.
    frame: FrameType | None = field(default=None, repr=False)
    frame_thread: int | None = field(default=None, repr=False)
    #: The tensor that the counts describe.
    subject: Any = field(default=None, repr=False)
    #: For harm to a parameter, its gradient or its state, its name.
    param: str | None = field(default=None, repr=False)
    #: The live operands of what is happening at `at`.
    inputs: tuple[Operand, ...] = field(default=(), repr=False)
    outputs: tuple[Operand, ...] = field(default=(), repr=False)

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def labelled(self) -> str:
        """The report, after the name of its rule if it has one."""
        return f"{self.rule}: {self.message}" if self.rule else self.message

    def as_plain_data(self) -> "Hit":
        """With no tensor or frame, so that it can be pickled."""
        origin = self.origin and replace(self.origin, inputs=(), outputs=())
        counts = (self.nan_count, self.inf_count, self.first_indices)
        rest = (self.rule, self.related, self.rewound)
        return Hit(self.condition, self.message, self.step, self.rank, self.at, origin, *counts, *rest)

    def to_json(self) -> dict[str, Any]:
        return {
            "condition": self.condition,
            "message": self.message,
            "step": self.step,
            "rank": self.rank,
            "at": self.at and self.at.to_json(),
            "origin": self.origin and self.origin.to_json(),
            "nan_count": self.nan_count,
            "inf_count": self.inf_count,
            "first_indices": [list(index) for index in self.first_indices],
            "rewound": self.rewound,
        }

    def to_warning_json(self) -> dict[str, Any]:
        origin = self.origin
        return {
            "rule": self.rule,
            "message": self.message,
            "step": self.step,
            "rank": self.rank,
            "origin": origin and {"file": origin.file, "line": origin.line, "module": origin.module},
            "related": [{"label": label, **place.to_json()} for label, place in self.related],
        }


#: Each watched tensor by its label. None for a gradient that does not exist just now.
Watched = dict[str, Any]


class Target:
    label: str
    #: What `Engine.target_named` takes in a later run. None for a target that cannot be found by name.
    lasting_name: str | None = None

    def current(self, modules: Any) -> Watched:
        raise NotImplementedError

    @property
    def is_gone(self) -> bool:
        """What it follows has been freed, so no write can come."""
        return False

    def owner(self) -> Any:
        """The module whose member it follows, once there is one."""
        return None


#: Orders triggers and threads by when they began.
serials = itertools.count(1)


@dataclass(eq=False)
class Trigger:
    """A condition, and what to do when it holds. Callbacks run on the thread that hit, with the engine muted."""

    #: None holds for every operation, or for every write to `target`.
    condition: Condition | None
    #: May block, or raise into the program. Where several triggers accept one event, only the first is called.
    on_hit: Callable[[Hit], None]
    #: Called for every trigger whose condition holds, before any `on_hit`: hit counts and log points go here.
    accept: Callable[[Hit], bool] | None = None
    #: A gutter breakpoint's file and line: only what that line runs, in its callees and its backward.
    line: tuple[str, int] | None = None
    #: For a gutter condition on the line's last result: must call its second argument, on this thread, once the
    #: frame has left the line. The hit is then delivered from inside that call.
    after_line: Callable[[FrameType, Callable[[], None]], None] | None = None
    #: Makes this a watch: the events are writes to the target and its replacement. From `Engine.target_of`.
    target: Target | None = None
    #: Replaces the engine's scope.
    scope: Scope | None = None
    #: Only the thread with this ident.
    thread: int | None = None
    #: The program itself asked for it. It covers threads that start later too, and outlasts a debugger's settings.
    is_guard: bool = False
    #: Replaces the session's `check`.
    check: str | None = None
    #: A person is waiting, so it hears of a bad loss or gradient at once, whether or not the step will be skipped.
    stops_live: bool = False
    #: The program outlives its hits, so a value that it has heard of is news again at each way into the weights.
    guards_weights: bool = False
    #: Its events are the warnings, which so become hits. It has no condition.
    on_warnings: bool = False
    #: Someone may look at the values of an origin's operands, so copies are kept.
    shows_values: bool = True

    serial: int = field(default_factory=lambda: next(serials), init=False)
    #: The origin lines that `harm`, `new_nan` and `new_inf` have spoken for.
    spoken: set[object] = field(default_factory=set, init=False, repr=False)
    #: For each origin line, the serial of the last birth that `harm` has offered, so that a birth counts once.
    counted: dict[object, int | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def event(self) -> str:
        if self.target is not None:
            return "write"
        if self.on_warnings:
            return "warning"
        return "operation" if self.condition is None else self.condition.event

    @property
    def text(self) -> str:
        if self.condition is not None:
            return self.condition.text
        if self.on_warnings:
            return "warnings"
        return "any operation" if self.target is None else f"watch {self.target.label}"

    def covers(self, stack: Stack) -> bool:
        """Whether the stack passes through the trigger's line. True for a trigger that has none."""
        if self.line is not None and self.line not in stack.memo:
            stack.memo[self.line] = any(map(self.is_on_line, stack.places))
        return self.line is None or bool(stack.memo[self.line])

    def is_on_line(self, place: Place) -> bool:
        assert self.line is not None
        file, line = self.line
        lines = source.statement_lines(file, line)
        on_line = place.line in lines if line == lines.start else place.line == line
        return on_line and real_path(place.file) == real_path(file)


Offer = tuple[Trigger, Hit]
