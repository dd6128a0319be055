"""Following non-finite values through operations: which are inherited, and which are born."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tensors.statistics import Statistics
from . import causes, policy
from .facts import operand_of
from .keepsakes import Keepsakes
from .ledger import Ledger
from .op_table import Role, tensors_in
from .operation import Operation, Output
from .scans import PLAIN, can_be_nonfinite, dense, kind_of_number, kinds_of, kinds_of_each, memory_of, where_kind
from .trails import INF, KINDS, NAN, NEGATIVE_INF, POSITIVE_INF, Birth, Nature, Trail, Trails

#: The trails that in-place operands had before the operation overwrote them, by `id`.
Before = dict[int, Trails]

_WORDS = {NAN: "NaN", POSITIVE_INF: "+Inf", NEGATIVE_INF: "-Inf"}
_DATA = "the NaN was in the data when it came in, from NumPy, Python, a checkpoint or a worker"


class Origins:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._keepsakes = Keepsakes()
        #: Operations ran unwatched, so a value with no trail need not be data.
        self.missed_some = False
        self._vetted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        #: GradScaler is multiplying the loss, or backward is running on such a loss.
        self.is_scaling = False
        #: Counts of the operations that left any non-finite value, and one that a read could object to.
        self.activity = 0
        self.suspicious_activity = 0

    def forget(self) -> None:
        self.missed_some = True
        self._ledger.entries.clear()
        self._vetted.clear()

    def has_vetted(self, args: Any) -> bool:
        """A quick answer for the usual in-place operation, whose target comes first."""
        target = args[0] if args else None
        is_plain = type(target) in PLAIN and target.layout is torch.strided  # type: ignore[union-attr]
        return is_plain and target.untyped_storage() in self._vetted  # type: ignore[union-attr]

    def vet(self, operation: Operation) -> None:
        """Before an in-place operation destroys the evidence, looks once at a target that may predate us."""
        for name, tensor, _ in operation.info.written(operation.args, operation.kwargs):
            memory = memory_of(tensor)
            if memory is not None and name not in operation.info.unread:
                storage = memory.untyped_storage()
                if storage not in self._vetted and not self._ledger.knows(tensor):
                    self._adopt(operation, tensor)
                if memory.nbytes >= storage.nbytes():
                    self._vetted.add(storage)

    def before(self, operation: Operation) -> Before:
        info = operation.info
        written = info.written(operation.args, operation.kwargs) if info.role is not Role.COLLECTIVE else []
        return {id(tensor): self._ledger.trails_of(tensor) for name, tensor, _ in written if name not in info.unread}

    def follow(self, operation: Operation, before: Before) -> list[tuple[Output, Trails]]:
        """Brings the ledger up to date, and returns the outputs that hold non-finite values."""
        role = operation.info.role
        if role is Role.ALLOCATE:
            self._presume(operation, Nature.DELIBERATE, "memory was allocated here and never written")
        elif role is Role.ADMIT:
            self._admit(operation)
        elif role is Role.COLLECTIVE:
            self._receive(operation)
        elif role in (Role.MOVE, Role.ARITHMETIC):
            return self._trace_outputs(operation, before)
        return []

    def _trace_outputs(self, operation: Operation, before: Before) -> list[tuple[Output, Trails]]:
        outputs = [output for output in operation.outputs if not _is_alias(operation, output)]
        if self._copies_unread_memory(operation, outputs):
            return []
        held = kinds_of_each([output.tensor for output in outputs])
        traced = [
            self._trace(operation, o, kinds, before) if kinds else {} for o, kinds in zip(outputs, held, strict=True)
        ]
        for output, trails in zip(outputs, traced, strict=True):
            if trails or output.is_written:
                self._ledger.record(output.tensor, trails, overwrites=not operation.info.writes_some)
        if any(held) and operation.name in ("cat", "stack"):
            self._record_pieces(operation)
        if any(held):
            self.activity += 1
            self.suspicious_activity += any(kinds & ~NEGATIVE_INF for kinds in held)
        return [(output, trails) for output, trails in zip(outputs, traced, strict=True) if trails]

    def _record_pieces(self, operation: Operation) -> None:
        """So that a slice of the result is blamed on the piece that it came from."""
        pieces = [(piece, self._ledger.trails_of(piece)) for piece in operation.args[0] if piece.numel()]
        result, dim = operation.result, operation.arguments.get("dim", 0)
        if len({trail.birth for _, trails in pieces for trail in trails.values()}) > 1 and memory_of(result) is result:
            sizes = [1 if operation.name == "stack" else piece.shape[dim] for piece, _ in pieces]
            for part, (_, trails) in zip(result.split(sizes, dim), pieces, strict=True):
                self._ledger.record(part, trails)

    def _copies_unread_memory(self, operation: Operation, outputs: list[Output]) -> bool:
        if operation.name == "copy" and operation.args[0].dtype is torch.uint8:
            if isinstance(operation.args[1], Tensor) and operation.args[1].dtype is torch.uint8:
                self._ledger.copy_bytes(operation.args[1], operation.args[0])
            return True
        if operation.name == "copy" and isinstance(operation.args[1], Tensor):
            # Gloo delivers some results by copying them from a buffer of its own, after the collective has returned.
            presumed = self._ledger.presumed_of(operation.args[0])
            return bool(
                presumed and presumed.birth.nature is Nature.RECEIVED and not self._ledger.knows(operation.args[1])
            )
        if operation.name in ("clone", "to_copy", "to") and outputs:
            presumed = self._ledger.presumed_of(operation.args[0])
            if presumed and presumed.birth.nature is Nature.DELIBERATE and self._ledger.is_untouched(operation.args[0]):
                self._ledger.presume(outputs[0].tensor, presumed)
                return True
        return False

    def _trace(self, operation: Operation, output: Output, kinds: int, before: Before) -> Trails:
        operands = operation.operands_of(output)
        sources = self._sources(operation, operands, kinds, before)
        trails: Trails = {}
        if kinds & INF:
            trails |= self._trace_infs(operation, output, kinds & INF, sources)
        if kinds & NAN:
            trails[NAN] = self._trace_nan(operation, output, sources)
        return trails

    def _sources(
        self, operation: Operation, operands: dict[str, Any], kinds: int, before: Before
    ) -> list[tuple[int, Trail]]:
        """The kind and trail of each non-finite value among the operands."""
        sources: list[tuple[int, Trail]] = []
        unknown = []
        for name, value in operands.items():
            for tensor in tensors_in(value):
                if operation.overwrote(tensor):
                    sources += before.get(id(tensor), {}).items()
                elif can_be_nonfinite(tensor) and _is_selected(operation, name, tensor):
                    trails = self._ledger.trails_of(tensor)
                    sources += trails.items()
                    if not trails:
                        unknown.append(tensor)
            if isinstance(value, float) and (kind := kind_of_number(value)) and name not in ("p", "ord"):
                cause = f"{operation.name} was given {_WORDS[kind]} as a literal"
                sources.append((kind, Trail(self._birth(operation, Nature.DELIBERATE, cause))))
        explained = {NAN if kind == NAN else INF for kind, _ in sources}
        if (kinds & NAN and NAN not in explained) or (kinds & INF and INF not in explained):
            for tensor in unknown:
                sources += self._adopt(operation, tensor).items()
        return sources

    def _trace_infs(self, operation: Operation, output: Output, kinds: int, sources: list[tuple[int, Trail]]) -> Trails:
        is_arithmetic = operation.info.role is Role.ARITHMETIC
        infs = [(kind, trail) for kind, trail in sources if kind & INF]
        if operation.name in policy.ABSORBS_NEGATIVE_INF and kinds & POSITIVE_INF:
            infs = [(kind, trail) for kind, trail in infs if kind != NEGATIVE_INF]
        trails: Trails = {}
        born = None
        for kind in (kind for kind in KINDS if kind & kinds):
            same_sign = [trail for sign, trail in infs if sign == kind]
            inherited = policy.first_to_blame(
                [trail for _, trail in infs] if is_arithmetic or not same_sign else same_sign
            )
            # A mask's -Inf is no excuse for a +Inf somewhere else.
            is_doubtful = inherited and (not same_sign or policy.is_excused(inherited.birth))
            fresh = _fresh(operation, output, INF) if is_doubtful else None
            if inherited is None or fresh is not None:
                born = born or self._computed(operation, output, INF, fresh)
                output.new |= 0 if sources else INF
            trails[kind] = _passed_on(operation, inherited) if inherited and fresh is None else Trail(born)  # type: ignore[arg-type]
        return trails

    def _trace_nan(self, operation: Operation, output: Output, sources: list[tuple[int, Trail]]) -> Trail:
        is_arithmetic = operation.info.role is Role.ARITHMETIC
        nan = policy.first_to_blame(trail for kind, trail in sources if kind == NAN)
        inf = policy.first_to_blame(trail for kind, trail in sources if kind & INF)
        output.new |= 0 if nan else NAN
        if nan and not is_arithmetic:
            return self._moved(operation, output, nan)
        fresh = _fresh(operation, output, NAN) if nan or inf else None
        if nan and nan.birth.nature is Nature.COMPUTED and not policy.is_excused(nan.birth):
            passed_on = _passed_on(operation, nan)
            if fresh is None or nan.rival:
                return passed_on
            return replace(passed_on, rival=self._computed(operation, output, NAN, fresh))
        if fresh is None and nan and nan.birth.nature is not Nature.DELIBERATE:
            return _passed_on(operation, nan)
        if fresh is None and inf and inf.birth.nature is not Nature.DELIBERATE:
            operation.cause = operation.cause or causes.explain(operation, output, NAN).text
            return replace(_passed_on(operation, inf), turned=inf.turned or (operation.title, operation.stack))
        birth = self._computed(operation, output, NAN, fresh)
        if fresh is None and (placeholder := nan or inf) and not placeholder.birth.is_unseen:
            birth.made_from = placeholder.birth
        return Trail(birth)

    def _moved(self, operation: Operation, output: Output, nan: Trail) -> Trail:
        if nan.birth.nature is Nature.DELIBERATE and policy.hides_a_birth(operation.name, operation.stack):
            output.new |= NAN
            operation.cause = "logdet of a matrix whose determinant is negative"
            return Trail(self._birth(operation, Nature.COMPUTED, operation.cause))
        if nan.rival and not output.is_written:
            # A program masks out the NaNs that it knows of, so those that get past are likelier the later ones.
            held = max(Statistics(tensor).nan_count for tensor in tensors_in(operation.args))
            if Statistics(output.tensor).nan_count < held:
                return Trail(nan.rival, nan.used, nan.met_weights)
        return nan

    def _computed(self, operation: Operation, output: Output, kind: int, fresh: Tensor | None) -> Birth:
        cause = causes.explain(operation, output, kind, fresh)
        operation.cause = cause.text
        birth = self._birth(operation, Nature.COMPUTED, cause.text)
        birth.is_log_of_zero = cause.is_log_of_zero
        birth.is_scaled = self.is_scaling and not cause.is_singular
        inputs, outputs = operation.live_operands(output)
        intact = tuple(
            each for each in inputs if not (isinstance(each.value, Tensor) and operation.overwrote(each.value))
        )
        self._keepsakes.keep(birth, intact, outputs)
        return birth

    def _birth(self, operation: Operation, nature: Nature, cause: str) -> Birth:
        name = operation.forward_op or operation.name
        birth = Birth(nature, name, operation.site, operation.phase, operation.step, operation.address, cause)
        birth.live_stack = operation.live_stack if operation.forward_op else None
        return birth

    def _adopt(self, operation: Operation, tensor: Tensor, nature: Nature | None = None) -> Trails:
        """Gives trails to what a tensor holds that no operation was seen to put there."""
        kinds = kinds_of(tensor)
        trails: Trails = {}
        if kinds & INF:
            how = "an Inf came in here, as a literal or with data"
            loaded = self._birth(operation, Nature.DELIBERATE, how)
            loaded.is_unseen = nature is None and self.missed_some
            trails = {kind: Trail(loaded) for kind in KINDS if kind & kinds & INF}
        if kinds & NAN:
            nature = nature or (Nature.UNSEEN if self.missed_some else Nature.DATA)
            birth = self._birth(
                operation, nature, "a NaN was written as a literal" if nature is Nature.DELIBERATE else _DATA
            )
            birth.is_unseen = nature is Nature.UNSEEN
            if nature is Nature.DATA:
                birth.cause += causes.whereabouts(tensor)
                self._keepsakes.keep(
                    birth, (operand_of(operation.runtime.modules.member_in(tensor)[0] or "data", tensor),), ()
                )
            trails[NAN] = Trail(birth)
        if trails:
            self._ledger.record(tensor, trails)
            self.suspicious_activity += bool(kinds & ~NEGATIVE_INF)
        return trails

    def _admit(self, operation: Operation) -> None:
        tensor = operation.result
        if not can_be_nonfinite(tensor) or self._ledger.knows(tensor) or not operation.stack.places:
            return
        memory = memory_of(tensor)
        if memory is None or (operation.name == "set" and memory.untyped_storage().filename):
            return  # A mapped checkpoint may be larger than memory. Its values are met when they are used.
        is_literal = operation.name != "set" and memory.untyped_storage().resizable()
        is_literal = is_literal and policy.is_written_as_nan(operation.stack)
        self._adopt(operation, tensor, Nature.DELIBERATE if is_literal else Nature.DATA)

    def _receive(self, operation: Operation) -> None:
        """The results may not have arrived yet, so they are not read. What this rank put in stays its own."""
        sent = [trails for tensor in tensors_in(operation.args) if (trails := self._ledger.trails_sent(tensor))]
        own = {kind: trail for kind in KINDS if (trail := policy.first_to_blame(t[kind] for t in sent if kind in t))}
        operation.runtime.ranks.announce(own.values())
        birth = self._birth(operation, Nature.RECEIVED, "")
        birth.is_scaled = self.is_scaling
        # The operations of c10d take their destination first. The functional ones return it.
        is_in_place = operation.overload.startswith("c10d.")
        for tensor in tensors_in(operation.args[0] if is_in_place else operation.result):
            if can_be_nonfinite(tensor):
                self._ledger.record(tensor, own, overwrites=False)
                self._ledger.presume(tensor, Trail(birth))
        self.activity += 1

    def _presume(self, operation: Operation, nature: Nature, cause: str) -> None:
        if isinstance(operation.result, Tensor) and operation.result.numel():
            self._ledger.presume(operation.result, Trail(self._birth(operation, nature, cause)))


def _passed_on(operation: Operation, trail: Trail) -> Trail:
    if operation.info.role is not Role.ARITHMETIC:
        return trail
    met_weights = trail.met_weights or (trail.birth.nature is not Nature.DELIBERATE and operation.site.in_model)
    return Trail(trail.birth, True, met_weights, trail.turned, trail.rival)


def _is_alias(operation: Operation, output: Output) -> bool:
    """Under `inference_mode`, `to`, `reshape` and `dropout` may return their operand."""
    if output.is_written or not operation.args or not isinstance(operation.args[0], Tensor):
        return False
    first, result = memory_of(operation.args[0]), memory_of(output.tensor)
    return first is not None and result is not None and first.untyped_storage() is result.untyped_storage()


def _is_selected(operation: Operation, name: str, tensor: Tensor) -> bool:
    """False for a branch of `where` whose non-finite values were all left behind."""
    if operation.name != "where" or operation.info.writes or not operation.runtime.ledger.knows(tensor):
        return True
    values, condition = dense(tensor), dense(operation.args[0])
    if values is None or condition is None:
        return True
    return bool((~values.isfinite() & (condition.bool() == (name == "self"))).any())


def _fresh(operation: Operation, output: Output, kind: int) -> Tensor | None:
    """For an element-wise operation, the bad elements whose operands were all finite, if there are any."""
    result = dense(output.tensor)
    if not operation.info.is_pointwise or operation.info.role is not Role.ARITHMETIC or result is None:
        return None
    fresh = where_kind(result, kind)
    for value in operation.operands_of(output).values():
        if isinstance(value, Tensor):
            values = None if operation.overwrote(value) else dense(value)
            if values is None:
                return None
            fresh &= values.isfinite().to(fresh.device)
        elif isinstance(value, float) and kind_of_number(value):
            return None
    return fresh if fresh.any() else None
