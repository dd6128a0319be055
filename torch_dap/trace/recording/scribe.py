"""Turns what the engine sees into rows. It is imported only once the program has imported torch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...engine.core import Engine
from ...engine.facts import ParameterFacts, operand_of
from ...engine.hits import Hit, Operand
from ...engine.op_table import tensors_in
from ...engine.operation import Operation
from ...engine.scope import Scope
from ...engine.stacks import Place
from ..options import RecordOptions
from ..schema import NEW_INF, NEW_NAN, PARAMETER, Measures
from .keeper import Keeper
from .measure import derived, measure
from .places import Places
from .storages import Key, Known, Location, Memory, Storages
from .writer import PartWriter

# The output of these has the elements of the first input. True where they are in another order.
_COPIES = {
    **dict.fromkeys(("view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "detach", "alias"), False),
    **dict.fromkeys(("clone", "contiguous"), False),
    **dict.fromkeys(("t", "transpose", "permute"), True),
}
# These read a little of what may be a whole data set, so a large input is not measured for their sake.
_PICKERS = frozenset({"index", "index_select", "embedding", "embedding_bag", "gather", "take"})
_LARGE = 1 << 16
_BIRTHS_REMEMBERED = 4096
_FINITE, _UNREAD, _SPOILED = range(3)


class Scribe:
    def __init__(self, engine: Engine, writer: PartWriter, options: RecordOptions, scope: Callable[[], Scope]) -> None:
        self._writer, self._scope, self._notice = writer, scope, engine.notice
        self._places = Places(writer, scope)
        self._keeper = Keeper(writer, options.values, engine.notice)
        self._storages = Storages()
        self._began = time.perf_counter()
        self._records_every_step = options.every == 1
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._last_index: dict[str | None, int] = {}
        #: The rows of the operands of each operation that made a non-finite value, by its step, index and thread.
        self._births: dict[tuple[int, int, str | None], tuple[int, str | None, dict[str, Key]]] = {}
        #: The rows of the last gradients or parameters, by `id`, until another operation runs.
        self._parameters: dict[int, Key] = {}
        self._names: dict[int, str] = {}
        self._harmed_lines: set[Place | None] = set()
        writer.describe(began=time.time(), torch=str(torch.__version__), scope=scope().settings.to_json())

    def operation(self, operation: Operation) -> bool:
        """True when all its outputs were read and are finite."""
        info, result, step, index = operation.info, operation.result, operation.step, operation.index
        writer, storages = self._writer, self._storages
        site, thread = self._places.of_operation(operation)
        if index != self._last_index.get(thread, 0) + 1:
            storages.epoch += 1
        self._last_index[thread] = index
        if self._parameters:
            self._parameters.clear()

        event, epoch = writer.next_event, storages.epoch
        inputs: list[Known] = []
        references, found = "", None
        for value in _arguments(operation) if info.takes_lists or operation.kwargs else operation.args:
            if isinstance(value, Tensor):
                memory, view = place = storages.find(value)
                known = memory.views.get(view)
                if known is None or known.epoch != epoch or known.step != step or memory.is_shared:
                    known = self._unknown_input(operation, value, place, -1 - len(inputs))
                if value is result:
                    found = place
                inputs.append(known)
                references += f",[{event - known.event},{known.slot}]"

        if info.has_one_output and isinstance(result, Tensor):
            state = self._output(operation, 0, result, info.writes_any, inputs, found)
        else:
            outputs = enumerate(operation.outputs)
            states = [self._output(operation, slot, each.tensor, each.is_written, inputs) for slot, each in outputs]
            state = max(states, default=_FINITE)
        started, number = round((operation.started - self._began) * 1e6), index if operation.is_numbered else None
        writer.event(step, site, started, f"[{references[1:]}]", number, round(operation.seconds * 1e9))
        if state == _SPOILED:
            self._note_birth(operation, event, inputs)
        if self._keeper.has_conditions:
            for subject in operation.subjects:
                self._keeper.offer("operation", subject, step, (event, subject.slot))
        return state == _FINITE

    def birth(self, operation: Operation) -> None:
        found = self._births.get((operation.step, operation.index, operation.thread_name))
        if found is None:
            return
        for subject in operation.subjects:
            if flags := NEW_NAN * subject.new_nan | NEW_INF * subject.new_inf:
                self._writer.flag(found[0], subject.slot, flags)
                self._keeper.offer("operation", subject, operation.step, (found[0], subject.slot))

    def parameters(self, kind: str, parameters: Sequence[ParameterFacts]) -> None:
        if not self._sees_everything():
            self._storages.epoch += 1
        for facts, site in zip(parameters, self._places.of_parameters(kind, parameters), strict=True):
            event = self._writer.next_event
            memory, view = self._storages.find(facts.parameter)
            memory.names[view] = facts.param
            known = self._refer(facts.t, facts.step, -1)
            measures = self._completed(known, facts.t)
            self._add_row(0, facts.t, facts.param, measures)
            is_norm_known = kind == "grad_norm" and measures is not None and not any(measures[:3])
            amount = measures.norm if is_norm_known else getattr(facts, kind)
            self._writer.event(facts.step, site, self._now(), self._references([known]), amount=amount)
            self._parameters[id(facts.t)] = (event, 0)
            self._keeper.offer(kind, facts, facts.step, (event, 0))

    def step_ended(self) -> None:
        # Writes that no operation shows are then wrong for one step at most.
        self._storages.epoch += 1
        self._last_index.clear()
        self._names.clear()
        self._parameters.clear()

    def harm(self, hit: Hit) -> None:
        self._storages.epoch += 1
        event, inputs = self._writer.next_event, []
        if isinstance(hit.subject, Tensor):
            known = self._refer(hit.subject, hit.step, -1)
            self._add_row(0, hit.subject, None, self._completed(known, hit.subject))
            inputs.append(known)
        self._writer.event(hit.step, self._places.of_hit("harm", hit), self._now(), self._references(inputs))
        self._writer.hit(event, False, {**hit.to_json(), "received": hit.received})
        line = hit.origin.place if hit.origin else None
        if line not in self._harmed_lines:
            self._harmed_lines.add(line)
            self._writer.pin(event)
            if isinstance(hit.subject, Tensor):
                self._keeper.keep(hit.step, (event, 0), hit.subject)
            self._keep_operands(hit)

    def hit(self, hit: Hit) -> None:
        self._keep_operands(hit)
        self._writer.hit(self._writer.next_event - 1, True, hit.to_json())

    def _unknown_input(self, operation: Operation, tensor: Tensor, place: Location, slot: int) -> Known:
        memory, view = place
        if type(tensor) is Parameter and view not in memory.names and operation.module is not None:
            memory.names[view] = self._name_of(tensor, operation)
        return self._refer(tensor, operation.step, slot, _can_measure(operation, tensor), place)

    def _refer(
        self, tensor: Tensor, step: int, slot: int, can_measure: bool = True, place: Location | None = None
    ) -> Known:
        """The row that describes a tensor as it is now. If this step has none, one is added to the next event."""
        memory, view = place or self._storages.find(tensor)
        known, epoch = memory.views.get(view), self._storages.epoch
        producer = memory.writer if known is None else known.producer
        if known is not None and known.epoch == epoch and not memory.is_shared:
            measures = known.measures
        elif can_measure:
            measures = self._measure(tensor)
            if known is not None and known.measures and measures and _has_changed(known.measures, measures):
                known = producer = None  # Something that we did not see has written it.
        else:
            # What was measured before an operation overwrote it is still true, if nothing can have been missed.
            trusted = known is not None and not memory.is_shared and self._sees_everything()
            measures, epoch = known.measures if known and trusted else None, -1
        if known is not None and known.step == step and (known.measures or not measures):
            known.epoch = epoch
            return known
        self._add_row(slot, tensor, _name(tensor, memory, view), measures, producer)
        known = Known(self._writer.next_event, slot, step, producer, measures, epoch)
        memory.remember(view, known)
        return known

    def _output(
        self,
        operation: Operation,
        slot: int,
        tensor: Tensor,
        is_written: bool,
        inputs: list[Known],
        place: Location | None = None,
    ) -> int:
        """Adds its row, and says whether it is finite, unread or spoiled."""
        info, event, epoch = operation.info, self._writer.next_event, self._storages.epoch
        same = inputs[0].measures if info.name in _COPIES and inputs and inputs[0].epoch == epoch else None
        # `view(dtype)` keeps the bits and changes the values.
        if same and operation.args[0].dtype is tensor.dtype:
            measures = derived(same, tensor, _COPIES[info.name] and tensor.ndim > 1, info.is_view)
        else:
            measures = self._measure(tensor) if info.fills_outputs or operation.may_read(tensor) else None
        memory, view = place or self._storages.find(tensor)
        if info.communicates and operation.is_collective:
            memory.is_shared = is_written = True
        known = Known(event, slot, operation.step, event, measures, epoch)
        if not info.is_view and (is_written or not memory.views):
            memory.writer, memory.views = event, {view: known}
        elif view not in memory.views:  # A view just like its base, as from `alias`, is not the producer of the base.
            memory.remember(view, known)
        self._add_row(slot, tensor, _name(tensor, memory, view) if memory.names else None, measures)
        return _UNREAD if measures is None else _SPOILED if measures[0] or measures[1] or measures[2] else _FINITE

    def _measure(self, tensor: Tensor) -> Measures | None:
        try:
            return measure(tensor)
        except RuntimeError as error:  # One tensor that torch cannot reduce, or has no memory to, is no reason to stop.
            self._notice(f"some tensors are recorded without statistics: {str(error).partition(chr(10))[0]}", "measure")
            return None

    def _completed(self, known: Known, tensor: Tensor) -> Measures | None:
        """With whatever was left out when an operation made it."""
        if known.measures is None:
            return self._measure(tensor)
        return derived(known.measures, tensor, is_reordered=False, is_view=False)

    def _add_row(
        self, slot: int, tensor: Tensor, param: str | None, measures: Measures | None, producer: int | None = None
    ) -> None:
        shape = _ragged_shape(tensor) if tensor.is_nested else tensor.shape
        key = (tensor.dtype, shape, tensor.device, param)
        layout = self._layouts.get(key)
        if layout is None:
            dtype = str(tensor.dtype).removeprefix("torch.")
            layout = self._layouts[key] = self._writer.layout(dtype, tuple(shape), str(tensor.device), param)
        self._writer.tensor(slot, layout, PARAMETER * (type(tensor) is Parameter), producer, measures)

    def _name_of(self, parameter: Tensor, operation: Operation) -> str | None:
        """Asked only while a module runs, since a model that is still being built would give other names."""
        if id(parameter) not in self._names:
            self._names = operation.runtime.modules.names_by_id()
        return self._names.pop(id(parameter), None)

    def _note_birth(self, operation: Operation, event: int, inputs: list[Known]) -> None:
        """Whether it is a birth, and whether it does harm, the engine says later."""
        rows = {id(tensor): known.key for tensor, known in zip(_arguments(operation), inputs, strict=True)}
        keys = {operand_of(name, None).name: rows[id(t)] for name, t in operation.inputs if id(t) in rows}
        for slot, output in enumerate(operation.outputs):
            keys[f"-> {output.name}"] = (event, slot)
        self._births[operation.step, operation.index, operation.thread_name] = (event, operation.address, keys)
        if len(self._births) > _BIRTHS_REMEMBERED:
            del self._births[next(iter(self._births))]

    def _keep_operands(self, hit: Hit) -> None:
        unrecorded = []
        for tensor in _tensors(*hit.inputs, *hit.outputs).values():
            memory, view = self._storages.find(tensor)
            known = memory.views.get(view)
            key = self._parameters.get(id(tensor)) or (known.key if known and known.step == hit.step else None)
            if key is None:
                unrecorded.append(tensor)
            else:
                self._keeper.keep(hit.step, key, tensor)
        if unrecorded:
            for slot, tensor in enumerate(unrecorded):
                self._add_row(slot, tensor, None, self._measure(tensor))
            event = self._writer.event(hit.step, self._places.of_hit("hit", hit), self._now())
            for slot, tensor in enumerate(unrecorded):
                self._keeper.keep(hit.step, (event, slot), tensor)
        for (step, _, _), (_, address, keys) in self._births.items():
            if hit.origin and address and address == hit.origin.address:
                outputs = {f"-> {name}": copy for name, copy in _tensors(*hit.origin.outputs).items()}
                for name, copy in {**_tensors(*hit.origin.inputs), **outputs}.items():
                    if name in keys:
                        self._keeper.keep(step, keys[name], copy)

    def _references(self, inputs: list[Known]) -> str:
        return f"[{','.join(f'[{self._writer.next_event - known.event},{known.slot}]' for known in inputs)}]"

    def _sees_everything(self) -> bool:
        return self._records_every_step and self._scope().is_everywhere

    def _now(self) -> int:
        return round((time.perf_counter() - self._began) * 1e6)


def _can_measure(operation: Operation, given: Tensor) -> bool:
    """Whether an input, now that the operation has run, can be read at a fair price and is what went in."""
    info, result = operation.info, operation.result
    if info.has_one_output and isinstance(result, Tensor):
        outputs, is_overwritten = [result], info.writes_any and given is result
    else:
        outputs, is_overwritten = [output.tensor for output in operation.outputs], operation.overwrote(given)
    if is_overwritten or (info.is_view and outputs and not operation.may_read(outputs[0])):
        return False
    picks = info.is_view or info.name in _PICKERS
    return not picks or given.numel() <= max(_LARGE, 4 * sum(map(Tensor.numel, outputs)))


def _has_changed(old: Measures, new: Measures) -> bool:
    margin = 1e-4 * new.norm
    return old[:3] != new[:3] or abs(old.norm - new.norm) > margin or abs(old.fingerprint - new.fingerprint) > margin


def _name(tensor: Tensor, memory: Memory, view: object) -> str | None:
    return memory.names.get(view) if type(tensor) is Parameter else None


def _arguments(operation: Operation) -> list[Tensor]:
    tensors = []
    for value in (*operation.args, *operation.kwargs.values()):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            tensors += tensors_in(value)
    return tensors


def _ragged_shape(nested: Tensor) -> tuple[int | None, ...]:
    return (nested.size(0), *[None] * (nested.dim() - 1))


def _tensors(*operands: Operand) -> dict[str, Tensor]:
    return {operand.name: operand.value for operand in operands if isinstance(operand.value, Tensor)}
