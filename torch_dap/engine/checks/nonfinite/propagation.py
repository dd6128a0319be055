"""Following non-finite values through operations: which are inherited, and which are born."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....tensors.statistics import Statistics
from ...ops import names
from ...ops.finite import (
    INF,
    KINDS,
    NAN,
    NEGATIVE_INF,
    POSITIVE_INF,
    can_be_nonfinite,
    dense,
    kind_of_number,
    kinds_of_each,
    memory_of,
    where_only_it_is_bad,
)
from ...ops.operation import Operation, Output
from ...ops.table import Role, tensors_in
from . import blame, causes, data_text, written
from .births import Births, birth_at
from .external_values import ExternalValues
from .provenance import Birth, Provenance, Provenances, Source
from .store import Store

#: The provenances that in-place operands had before the operation overwrote them, by `id`.
Before = dict[int, Provenances]
#: The key in it for what a custom function's forward was given.
SAVED = 0

_WORDS = {NAN: "NaN", POSITIVE_INF: "+Inf", NEGATIVE_INF: "-Inf"}


class Propagation:
    def __init__(self, store: Store, births: Births, external: ExternalValues) -> None:
        self._store = store
        self._births = births
        self._external = external

    def before(self, operation: Operation) -> Before:
        info = operation.info
        if info.communicates:
            return self._external.send(operation)
        targets = info.written(operation.args, operation.kwargs)
        return {
            id(tensor): self._store.provenances_of(tensor) for name, tensor, _ in targets if name not in info.unread
        }

    def follow(self, operation: Operation, before: Before) -> list[tuple[Output, Provenances]]:
        """Brings the store up to date, and returns the outputs that hold non-finite values."""
        role = operation.info.role
        if role is Role.ALLOCATE:
            self._external.allocate(operation)
        elif role is Role.ADMIT:
            self._external.admit(operation)
        elif role is Role.COLLECTIVE:
            self._external.receive(operation, before)
        elif role in (Role.MOVE, Role.ARITHMETIC):
            return self._trace_outputs(operation, before)
        return []

    def _trace_outputs(self, operation: Operation, before: Before) -> list[tuple[Output, Provenances]]:
        outputs = [output for output in operation.outputs if not _is_alias(operation, output)]
        if not outputs or self._external.copies_unread_memory(operation):
            return []
        if operation.info.known_as in names.GROUPED_PRODUCTS:
            return self._trace_grouped(operation, outputs[0])
        held = kinds_of_each([output.tensor for output in outputs])
        traced = [
            self._trace(operation, o, kinds, before) if kinds else {} for o, kinds in zip(outputs, held, strict=True)
        ]
        for output, provenances in zip(outputs, traced, strict=True):
            if provenances or output.is_written:
                self._store.record(output.tensor, provenances, overwrites=not operation.info.writes_some)
        if any(held) and operation.info.known_as in ("cat", "stack"):
            self._record_pieces(operation)
        return [(output, provenances) for output, provenances in zip(outputs, traced, strict=True) if provenances]

    def _trace_grouped(self, operation: Operation, output: Output) -> list[tuple[Output, Provenances]]:
        part = replace(output, tensor=self._external.written_part(operation))
        kinds = kinds_of_each([part.tensor])[0]
        provenances = self._trace(operation, part, kinds, {}) if kinds else {}
        self._store.record(part.tensor, provenances)
        output.new = part.new
        return [(output, provenances)] if provenances else []

    def _record_pieces(self, operation: Operation) -> None:
        """So that a slice of the result is blamed on the piece that it came from."""
        pieces = [(piece, self._store.provenances_of(piece)) for piece in operation.args[0] if piece.numel()]
        result, dim = operation.result, operation.arguments.get("dim", 0)
        births = {provenance.birth for _, provenances in pieces for provenance in provenances.values()}
        if len(births) > 1 and result.layout is torch.strided and not result.is_nested:
            sizes = [1 if operation.name == "stack" else piece.shape[dim] for piece, _ in pieces]
            for part, (_, provenances) in zip(result.split(sizes, dim), pieces, strict=True):
                self._store.record(part, provenances)

    def _trace(self, operation: Operation, output: Output, kinds: int, before: Before) -> Provenances:
        operands = operation.operands_of(output)
        sources = self._sources(operation, operands, kinds, before)
        provenances: Provenances = {}
        if kinds & INF:
            provenances |= self._trace_infs(operation, output, kinds & INF, sources)
        if kinds & NAN:
            provenances[NAN] = self._trace_nan(operation, output, sources)
        is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in([*operands.values()]))
        for birth in (provenance.birth for provenance in provenances.values()):
            birth.is_in_a_graph |= is_recorded
            if birth.source is Source.DATA and birth.argument is None and operation.site.in_model:
                self._note_argument(operation, birth)
        return provenances

    def _note_argument(self, operation: Operation, birth: Birth) -> None:
        def holds(tensor: Tensor) -> bool:
            return any(each.birth is birth for each in self._store.provenances_of(tensor).values())

        birth.argument = ""
        with operation.program.faults:
            birth.argument = data_text.argument_holding(holds)

    def _sources(
        self, operation: Operation, operands: dict[str, Any], kinds: int, before: Before
    ) -> list[tuple[int, Provenance]]:
        """The kind and provenance of each non-finite value among the operands."""
        sources = list(before.get(SAVED, {}).items())
        unknown = []
        for name, value in operands.items():
            if name == "self" and operation.info.known_as in names.SCALES_ITS_INPUT and operands.get("beta") == 0:
                continue
            for tensor in tensors_in(value):
                if operation.overwrote(tensor):
                    sources += (before.get(id(tensor)) or self._external.overwritten(operation, tensor)).items()
                elif can_be_nonfinite(tensor) and _is_selected(operation, name, tensor, self._store):
                    provenances = self._store.provenances_of(tensor)
                    sources += provenances.items()
                    if not provenances:
                        unknown.append(tensor)
            if isinstance(value, float) and (kind := kind_of_number(value)) and name not in ("p", "ord"):
                cause = f"{operation.name} was given {_WORDS[kind]} as a literal"
                sources.append((kind, Provenance(birth_at(operation, Source.DELIBERATE, cause))))
        explained = {NAN if kind == NAN else INF for kind, _ in sources}
        if (kinds & NAN and NAN not in explained) or (kinds & INF and INF not in explained):
            for tensor in unknown:
                sources += self._external.adopt(operation, tensor).items()
        return sources

    def _trace_infs(
        self, operation: Operation, output: Output, kinds: int, sources: list[tuple[int, Provenance]]
    ) -> Provenances:
        is_arithmetic = operation.info.role is Role.ARITHMETIC
        infs = [(kind, provenance) for kind, provenance in sources if kind & INF]
        if operation.info.known_as in names.ABSORBS_NEGATIVE_INF and kinds & POSITIVE_INF:
            infs = [(kind, provenance) for kind, provenance in infs if kind != NEGATIVE_INF]
        provenances: Provenances = {}
        born: Provenance | None = None
        for kind in (kind for kind in KINDS if kind & kinds):
            same_sign = [provenance for sign, provenance in infs if sign == kind]
            candidates = same_sign if same_sign and not is_arithmetic else [provenance for _, provenance in infs]
            inherited = blame.first_to_blame(candidates)
            # A mask's -Inf is no excuse for a +Inf somewhere else.
            is_doubtful = inherited and (not same_sign or blame.is_excused(inherited.birth))
            fresh = _fresh(operation, output, INF) if is_doubtful else None
            if inherited and fresh is None:
                _count_hidden(operation, output, candidates)
                # The log of a ratio to zero, such as the PSNR of equal images, is a log of zero but for its sign.
                inherited.birth.is_log_of_zero |= operation.info.known_as in names.LOGS and inherited.birth.is_singular
                provenances[kind] = _passed_on(operation, blame.with_other_masks(inherited, candidates))
            else:
                provenances[kind] = born = born or Provenance(self._births.computed(operation, output, INF, fresh))
                output.new |= 0 if sources else INF
            if provenances[kind].reduced is None and _reduces(operation, output):
                provenances[kind] = replace(provenances[kind], reduced=(operation.title, operation.stack))
        return provenances

    def _trace_nan(self, operation: Operation, output: Output, sources: list[tuple[int, Provenance]]) -> Provenance:
        is_arithmetic = operation.info.role is Role.ARITHMETIC
        nan = blame.first_to_blame(provenance for kind, provenance in sources if kind == NAN)
        inf = blame.first_to_blame(provenance for kind, provenance in sources if kind & INF)
        if not sources and output.is_written and operation.info.updates_statistics and operation.program.missed_some:
            birth = birth_at(operation, Source.UNSEEN, "")  # Finite values give no NaN mean, so it was there before.
            birth.is_unseen = True
            return Provenance(birth, used=True)
        output.new |= 0 if nan else NAN
        if nan and not is_arithmetic:
            return self._moved(operation, output, nan)
        fresh = _fresh(operation, output, NAN) if nan or inf else None
        if nan and nan.birth.source is Source.COMPUTED and not blame.is_excused(nan.birth):
            passed_on = _passed_on(operation, nan)
            if fresh is None or nan.rival:
                return passed_on
            return replace(passed_on, rival=self._births.computed(operation, output, NAN, fresh))
        if fresh is None and nan and not _is_literal(nan.birth):
            return _passed_on(operation, nan)
        if fresh is None and inf and not _is_literal(inf.birth):
            operation.cause = operation.cause or causes.explain(operation, output, NAN).text
            return replace(_passed_on(operation, inf), turned=inf.turned or (operation.title, operation.stack))
        if fresh is None and inf and inf.birth.is_loaded and not names.APPLIES_MASKS.search(operation.info.known_as):
            birth = replace(inf.birth, source=Source.DATA)
            return Provenance(birth, True, operation.site.in_model, turned=(operation.title, operation.stack))
        birth = self._births.computed(operation, output, NAN, fresh)
        if fresh is None and (placeholder := nan or inf) and not placeholder.birth.is_unseen:
            masks = blame.with_other_masks(placeholder, (each for kind, each in sources if kind & INF)).masks
            birth.made_from, birth.is_from_a_placeholder = (placeholder.birth, *masks), nan is not None
            return Provenance(
                birth if nan else _the_user_s_mask(birth), met_weights=nan is not None and operation.site.in_model
            )
        return Provenance(birth)

    def _moved(self, operation: Operation, output: Output, nan: Provenance) -> Provenance:
        # The last part of `logdet` chooses a literal NaN for a negative determinant.
        if _is_literal(nan.birth) and operation.info.known_as == "where" and written.running_function() == "logdet":
            output.new |= NAN
            operation.cause = "logdet of a matrix whose determinant is negative"
            return Provenance(birth_at(operation, Source.COMPUTED, operation.cause))
        if nan.rival and not output.is_written:
            # A program masks out the NaNs that it knows of, so those that get past are likelier the later ones.
            held = max(Statistics(tensor).nan_count for tensor in tensors_in(operation.args))
            if Statistics(output.tensor).nan_count < held:
                return Provenance(nan.rival, nan.used, nan.met_weights)
        return nan


def _passed_on(operation: Operation, provenance: Provenance) -> Provenance:
    if operation.info.role is not Role.ARITHMETIC:
        return provenance
    met_weights = provenance.met_weights or (not _is_literal(provenance.birth) and operation.site.in_model)
    return replace(provenance, used=True, met_weights=met_weights)


def _is_literal(birth: Birth) -> bool:
    return birth.source is Source.DELIBERATE and not birth.is_uninitialised


def _reduces(operation: Operation, output: Output) -> bool:
    if operation.info.role is not Role.ARITHMETIC or operation.info.is_pointwise:
        return False
    return any(each.numel() > output.tensor.numel() for each in tensors_in([*operation.operands_of(output).values()]))


def _count_hidden(operation: Operation, output: Output, masks: list[Provenance]) -> None:
    """For a mask on logits that is being applied now. Those of attention are large, and are not counted."""
    if output.tensor.dim() <= 2 and not operation.site.in_model:
        births = {birth for each in masks for birth in (each.birth, *each.masks) if _is_literal(birth)}
        newest = max(births, key=lambda birth: birth.serial, default=None)
        if newest is not None and newest.hidden is None and (values := dense(output.tensor)) is not None:
            newest.hidden = values.isinf().sum() if values.numel() > 1 else None


def _the_user_s_mask(birth: Birth) -> Birth:
    """Where masks made a NaN inside a package, the line to mend is that of the user's mask that hid most."""
    own = [each for each in birth.made_from if blame.package_running(each.site.stack) is None]
    if len(birth.made_from) < 2 or not own or blame.package_running(birth.site.stack) is None:
        return birth
    totals = {each: int(each.hidden) for each in birth.made_from if each.hidden is not None}

    def hidden_by(mask: Birth) -> int:
        return totals.get(mask, 0) - max((n for each, n in totals.items() if each.serial < mask.serial), default=0)

    mask = max(own, key=lambda each: (hidden_by(each), each.serial))
    others = tuple(each for each in birth.made_from if each is not mask)
    cause = f"this mask and {len(others)} more leave nothing of a row: {birth.cause}"
    return replace(birth, op=mask.op, site=mask.site, address=mask.address, cause=cause, made_from=others)


def _is_alias(operation: Operation, output: Output) -> bool:
    """Under `inference_mode`, `to`, `reshape` and `dropout` may return their operand."""
    if output.is_written or not operation.args or not isinstance(operation.args[0], Tensor):
        return False
    first, result = memory_of(operation.args[0]), memory_of(output.tensor)
    return first is not None and result is not None and first.untyped_storage() is result.untyped_storage()


def _is_selected(operation: Operation, name: str, tensor: Tensor, store: Store) -> bool:
    """False for a branch of `where` whose non-finite values were all left behind."""
    if operation.info.known_as != "where" or operation.info.writes or not store.knows(tensor):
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
    operands = []
    for value in operation.operands_of(output).values():
        if isinstance(value, Tensor):
            values = None if operation.overwrote(value) else dense(value)
            if values is None:
                return None
            operands.append(values)
        elif isinstance(value, float) and kind_of_number(value):
            return None
    return where_only_it_is_bad(result, kind, operands)
