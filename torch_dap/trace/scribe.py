"""Turns what the engine sees into rows. It is imported only once the program has imported torch."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..engine.core import Engine
from ..engine.facts import ParameterFacts, SubjectFacts, operand_of
from ..engine.hits import Hit, Operand
from ..engine.operation import Operation
from ..engine.scope import Scope
from ..engine.stacks import Place
from .keeper import Keeper
from .measure import measure, rearranged
from .options import RecordOptions
from .places import Places
from .schema import NEW_INF, NEW_NAN, PARAMETER, Measures
from .storages import Key, Known, Memory, Storages
from .writer import PartWriter

# The output of these has the elements of the first input: in the same order, or in another.
_SAME_ORDER = frozenset(
    {"view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "detach", "alias", "clone", "contiguous"}
)
_OTHER_ORDER = frozenset({"t", "transpose", "permute"})
# These read a little of what may be a whole data set, so a large input is not measured for their sake.
_PICKERS = frozenset({"index", "index_select", "embedding", "embedding_bag", "gather", "take"})
_LARGE = 1 << 16
_BIRTHS_REMEMBERED = 4096


class Scribe:
    def __init__(self, engine: Engine, writer: PartWriter, options: RecordOptions, scope: Callable[[], Scope]) -> None:
        self._writer, self._scope = writer, scope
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

    def operation(self, operation: Operation) -> None:
        started = self._now() - round(operation.seconds * 1e6)
        event, step, thread = self._writer.next_event, operation.step, operation.thread_name
        if operation.index != self._last_index.get(thread, 0) + 1:
            self._storages.epoch += 1
        self._last_index[thread] = operation.index
        self._parameters.clear()

        if operation.module is not None:
            self._learn_names(operation)
        subjects = operation.subjects
        inputs = self._inputs(operation, subjects)
        first = next(iter(inputs.values()), None)
        outputs = [self._output(operation, subject, first) for subject in subjects]
        self._writer.event(
            step,
            self._places.of_operation(operation),
            started,
            self._references([known.key for known in inputs.values()]),
            number=operation.index if operation.address else None,
            duration=round(operation.seconds * 1e9),
        )
        if any(_spoiled(measures) for measures in outputs):
            self._note_birth(operation, event, inputs, outputs)
        for subject in subjects:
            self._keeper.offer("operation", subject, step, (event, subject.slot))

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
            self._add_row(0, facts.t, facts.param, known.measures)
            inputs = self._references([known.key])
            self._writer.event(facts.step, site, self._now(), inputs, amount=getattr(facts, kind))
            self._parameters[id(facts.t)] = (event, 0)
            self._keeper.offer(kind, facts, facts.step, (event, 0))

    def step_ended(self) -> None:
        # Writes that no operation shows are then wrong for one step at most.
        self._storages.epoch += 1
        self._last_index.clear()
        self._names.clear()

    def harm(self, hit: Hit) -> None:
        self._storages.epoch += 1
        event, keys = self._writer.next_event, []
        if isinstance(hit.subject, Tensor):
            known = self._refer(hit.subject, hit.step, -1)
            self._add_row(0, hit.subject, None, known.measures)
            keys.append(known.key)
        self._writer.event(hit.step, self._places.of_hit("harm", hit), self._now(), self._references(keys))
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

    def _inputs(self, operation: Operation, subjects: Sequence[SubjectFacts]) -> dict[str, Known]:
        written = {id(output.tensor) for output in operation.outputs if output.is_written}
        largest = math.inf
        if operation.is_view or operation.name in _PICKERS:
            largest = max(_LARGE, 4 * sum(subject.t.numel() for subject in subjects))
        inputs: dict[str, Known] = {}
        for name, value in operation.inputs:
            if isinstance(value, Tensor):
                can_measure = id(value) not in written and (largest == math.inf or value.numel() <= largest)
                inputs[name] = self._refer(value, operation.step, -1 - len(inputs), can_measure)
        return inputs

    def _refer(self, tensor: Tensor, step: int, slot: int, can_measure: bool = True) -> Known:
        """The row that describes a tensor as it is now. If this step has none, one is added to the next event."""
        memory, view = self._storages.find(tensor)
        known, epoch = memory.views.get(view), self._storages.epoch
        producer = memory.writer if known is None else known.producer
        if known is not None and self._storages.is_current(memory, known):
            measures = known.measures
        elif can_measure:
            measures = measure(tensor)
            if known is not None and known.measures and measures and known.measures.checksum != measures.checksum:
                known = producer = None  # Something that we did not see has written it.
        else:
            # What was measured before an operation overwrote it is still true, if nothing can have been missed.
            trusted = known is not None and not memory.is_shared and self._sees_everything()
            measures, epoch = known.measures if known and trusted else None, -1
        if known is not None and known.step == step and (known.measures or not measures):
            known.epoch = epoch
            return known
        self._add_row(slot, tensor, _name(tensor, memory, view), measures, producer)
        known = Known((self._writer.next_event, slot), step, producer, measures, epoch)
        memory.remember(view, known)
        return known

    def _output(self, operation: Operation, subject: SubjectFacts, source: Known | None) -> Measures | None:
        tensor, event, name = subject.t, self._writer.next_event, operation.name
        memory, view = self._storages.find(tensor)
        same = source.measures if source and source.epoch == self._storages.epoch else None
        if same and (name in _SAME_ORDER or name in _OTHER_ORDER) and not _reinterprets(operation, tensor):
            measures = same if name in _SAME_ORDER or tensor.ndim < 2 else rearranged(same, tensor)
            measures = measures if subject.has_values else None
        else:
            measures = measure(tensor) if subject.has_values else None
        memory.is_shared |= operation.is_collective
        if not operation.is_view and (operation.writes or not memory.views or _is_written(subject)):
            memory.written(event)
        # A view that is just like its base, as from `detach`, does not become the producer of the base.
        if view not in memory.views:
            memory.remember(view, Known((event, subject.slot), operation.step, event, measures, self._storages.epoch))
        self._add_row(subject.slot, tensor, _name(tensor, memory, view), measures)
        return measures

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

    def _learn_names(self, operation: Operation) -> None:
        """Only while a module runs, since a model that is still being built would give other names."""
        for _, value in operation.inputs:
            if type(value) is Parameter:
                memory, view = self._storages.find(value)
                if view not in memory.names:
                    if id(value) not in self._names:
                        self._names = operation.runtime.modules.names_by_id()
                    memory.names[view] = self._names.pop(id(value), None)

    def _note_birth(
        self, operation: Operation, event: int, inputs: dict[str, Known], outputs: list[Measures | None]
    ) -> None:
        """Whether it is a birth, and whether it does harm, the engine says later."""
        keys = {operand_of(name, None).name: known.key for name, known in inputs.items()}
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
                self._add_row(slot, tensor, None, measure(tensor))
            event = self._writer.event(hit.step, self._places.of_hit("hit", hit), self._now())
            for slot, tensor in enumerate(unrecorded):
                self._keeper.keep(hit.step, (event, slot), tensor)
        for (step, _, _), (_, address, keys) in self._births.items():
            if hit.origin and address and address == hit.origin.address:
                outputs = {f"-> {name}": copy for name, copy in _tensors(*hit.origin.outputs).items()}
                for name, copy in {**_tensors(*hit.origin.inputs), **outputs}.items():
                    if name in keys:
                        self._keeper.keep(step, keys[name], copy)

    def _references(self, keys: list[Key]) -> str:
        event = self._writer.next_event
        return f"[{','.join([f'[{event - other},{slot}]' for other, slot in keys])}]"

    def _sees_everything(self) -> bool:
        return self._records_every_step and self._scope().is_everywhere

    def _now(self) -> int:
        return round((time.perf_counter() - self._began) * 1e6)


def _name(tensor: Tensor, memory: Memory, view: object) -> str | None:
    return memory.names.get(view) if type(tensor) is Parameter else None


def _spoiled(measures: Measures | None) -> bool:
    return measures is not None and bool(measures.nan_count or measures.posinf_count or measures.neginf_count)


def _is_written(subject: SubjectFacts) -> bool:
    return subject.output is not None and subject.output.is_written


def _reinterprets(operation: Operation, output: Tensor) -> bool:
    """`view(dtype)` keeps the bits and changes the values."""
    return bool(operation.args[0].dtype is not output.dtype)


def _ragged_shape(nested: Tensor) -> tuple[int | None, ...]:
    return (nested.size(0), *[None] * (nested.dim() - 1))


def _tensors(*operands: Operand) -> dict[str, Tensor]:
    return {operand.name: operand.value for operand in operands if isinstance(operand.value, Tensor)}
