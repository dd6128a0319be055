"""The events of a training step other than operations. Whatever costs anything is worked out when first asked for."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from ...tensors.caching import once
from ...tensors.values import readable
from ..base.hits import Offer
from ..base.scope import Scope
from ..base.stacks import Site
from .facts import GradientFacts, ParameterFacts, UpdateFacts
from .finite import measure, read
from .program import Program
from .table import tensors_in
from .thread_state import ThreadState

_Facts = TypeVar("_Facts", bound=ParameterFacts)
_GRADIENT = attrgetter("grad")


@dataclass(eq=False)
class ModuleCall:
    """An outermost call of a module."""

    state: ThreadState
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: A check sets it in `module_called` to hear the operations of a call that would run unwatched.
    wants_operations: bool = False
    result: Any = None

    @property
    def results(self) -> list[Tensor]:
        """The tensors in its result, which may be a dictionary."""
        return list(tensors_in(list(dict.values(self.result)) if isinstance(self.result, dict) else self.result))


class Backward:
    """An outermost `backward` or `autograd.grad`."""

    def __init__(
        self, program: Program, state: ThreadState, roots: Sequence[Any], accumulates: bool, site: Site
    ) -> None:
        self._program = program
        self.state, self.site = state, site
        #: Tensors, or edges of the graph.
        self.roots = roots
        #: False for `autograd.grad`, which leaves `.grad` alone.
        self.accumulates = accumulates
        self.keeps_graph = False
        # With a larger output and a gradient for it, the loss is somewhere further on.
        self.losses = [root for root in roots if accumulates and isinstance(root, Tensor) and root.numel() == 1]
        #: What GradScaler was given, where it has scaled one loss.
        self.unscaled_loss: Tensor | None = None
        #: The parameters reached by the backwards nested in this one, as reentrant checkpointing nests them.
        self.nested_leaves: list[Tensor] = []
        #: It runs on a device that nothing may wait for. If its loss or gradients are bad, `settled` comes later.
        self.is_deferred = False
        #: Those that it gave a bad gradient, which may have been cleared or cleaned by the time of `settled`.
        self.spoiled: list[Tensor] = []
        self.memo: dict[object, Any] = {}

    def add_parameters(self, leaves: list[Tensor]) -> None:
        """Those of backwards that were nested in it unseen."""
        self.parameters = list({id(leaf): leaf for leaf in (*self.parameters, *leaves)}.values())

    @once
    def parameters(self) -> list[Tensor]:
        """Those that it gave a gradient to. Costs a walk of the graph."""
        leaves = leaves_under(self.roots) + self.nested_leaves if self.accumulates else []
        found = {id(leaf): leaf for leaf in leaves if leaf.grad is not None}
        if any(isinstance(leaf, Parameter) and leaf.grad is None for leaf in leaves):
            # FSDP runs on gathered copies, and moves their gradients to the shards that its modules hold.
            modules = self._program.modules
            modules.names_of(leaves)
            members = (tensor for _, _, _, tensor in modules.members() if isinstance(tensor, Parameter))
            found |= {id(each): each for each in members if type(each) is not Parameter and each.grad is not None}
        return list(found.values())

    @once
    def gradients(self) -> list[GradientFacts]:
        """The subjects of `grad_norm`."""
        subjects = _facts(self._program, GradientFacts, self.parameters)
        factor = self._program.loss_scale.factor() if subjects else 1.0
        for subject in subjects:
            subject.loss_scale = factor
        return subjects


class Update:
    """An outermost step of an optimizer."""

    def __init__(
        self, program: Program, state: ThreadState, optimizer: Optimizer, has_closure: bool, site: Site
    ) -> None:
        self._program = program
        self.state, self.site = state, site
        self.optimizer = optimizer
        #: Forward and backward then run inside the step, after `before_update`.
        self.has_closure = has_closure
        #: The mode will be left out of the step if it is tame.
        self.may_go_unwatched = False
        #: A check sets it in `before_update` when it has shown that the step can make no non-finite value.
        self.is_tame = False
        #: The mode was off while it ran.
        self.was_paused = False
        self.memo: dict[object, Any] = {}
        self._copies: dict[int, tuple[Tensor, Tensor | None]] | None = None

    @property
    def was_unwatched(self) -> bool:
        """It was paused because it was found tame."""
        return self.was_paused and self.may_go_unwatched

    @property
    def parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.optimizer.param_groups))

    @property
    def with_gradients(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters if parameter.grad is not None]

    @once
    def gradient_norms(self) -> tuple[list[Tensor], list[float]]:
        """The parameters that have a gradient, and its norm. It waits for their device."""
        parameters = self.with_gradients
        return parameters, read(measure(list(map(_GRADIENT, parameters))))

    def keep_weights(self, leave_out: Collection[int] = ()) -> None:
        """Call it in `before_update` to have `changes` afterwards. A parameter left out, by `id`, gets no `before`."""
        copies = self._copies = self._copies or {}
        for each in self.parameters:
            if copies.get(id(each), (each, None))[1] is None and (values := readable(each)) is not None:
                copies[id(each)] = (each, None if id(each) in leave_out else values.clone())

    @once
    def changes(self) -> list[UpdateFacts] | None:
        """The subjects of `change`. None if no weights were kept, or a fused optimizer skipped inside its step."""
        if self._copies is None or getattr(self.optimizer, "found_inf", False):
            return None
        subjects = _facts(self._program, UpdateFacts, [parameter for parameter, _ in self._copies.values()])
        for subject, (_, before) in zip(subjects, self._copies.values(), strict=True):
            if before is not None:
                subject.before = before
        return subjects


@dataclass(eq=False)
class Unexplained:
    """Tensors that something unwatched has filled, perhaps with non-finite values that no rerun has shown."""

    tensors: list[Tensor]
    name: str
    site: Site
    phase: str
    cause: str
    #: They are gradients that DDP has averaged over the ranks.
    is_shared: bool = False


@dataclass(eq=False)
class Uncaught:
    """An exception that is ending the program, a thread or a guard. Its frames are dead."""

    state: ThreadState
    error: BaseException
    offers: list[Offer] = field(default_factory=list)


def leaves_under(outputs: Iterable[Any]) -> list[Tensor]:
    """The tensors into which a backward from these outputs accumulates gradients."""
    leaves = [output for output in outputs if isinstance(output, Tensor) and output.grad_fn is None]
    pending: list[Any] = [getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            edges = node.next_functions
            if edges:
                for following, _ in edges:
                    pending.append(following)
            elif hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


def in_scope(subjects: Sequence[_Facts], scope: Scope) -> Sequence[_Facts]:
    return [each for each in subjects if scope.allows_module(each.module)] if scope.settings.modules else subjects


def _facts(program: Program, kind: type[_Facts], parameters: Sequence[Tensor]) -> list[_Facts]:
    session, name_of = program.session, _namer(program, parameters)
    at, step, rank = session.scope.blame(program.stack_here()), session.step, session.rank
    return [kind(parameter, name_of, step, rank, at) for parameter in parameters]


def _namer(program: Program, parameters: Sequence[Tensor]) -> Callable[[Tensor], str | None]:
    names: list[dict[int, str]] = []

    def name_of(parameter: Tensor) -> str | None:
        if not names:
            names.append(program.modules.names_of(parameters))
        return names[0].get(id(parameter))

    return name_of
