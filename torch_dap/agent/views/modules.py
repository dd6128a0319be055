"""The row of a `torch.nn.Module`, and the rows inside it."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import Module

from ...tensors.caching import once
from ...tensors.summary import nonfinite_counts, number
from ...tensors.torch_internals import children_of
from ...tensors.values import gradient_of
from .attributes import raw_row
from .expressions import attribute, extended, keyed
from .paging import PAGE
from .reader import SUMMARY, Reader
from .tensors import TensorView
from .view import Computed, Label, Listing, Place, Row, Text, View, counted

_INDEXED = (torch.nn.ModuleList, torch.nn.Sequential)
_KEYED = (torch.nn.ModuleDict, torch.nn.ParameterDict)


class ModuleView(View):
    menu_context = "module"
    has_named = True

    def __init__(self, module: Module, place: Place) -> None:
        self._module = module
        self._place = place
        self.type_name = type(module).__name__

    def text(self, reader: Reader) -> Text:
        health = reader.health(self._tensors())
        words = [self.type_name, *health.warning(), self._size(), self._mode(), *health.assurance()]
        # Only torch's own layers: a user's extra_repr could do anything, and a container's lists all it holds.
        home = type(self._module).extra_repr.__module__
        if home.startswith("torch.nn.modules.") and not home.endswith(".container"):
            with suppress(AttributeError):  # Its __init__ has not finished.
                words += filter(None, [self._module.extra_repr()])
        return Text(" · ".join(words))

    def console_text(self, reader: Reader) -> Text:
        return Text(f"{self.text(reader).line}\n{self._module!r}")

    def named(self, reader: Reader) -> list[Row]:
        module, expression = self._module, self._place.expression
        rows = []
        for position, (name, child) in enumerate(children_of(module)):
            shown = f"[{position}]" if isinstance(module, _INDEXED) and name.isdigit() else name
            rows.append(Row(shown, child, _child_expression(module, expression, name, position)))
        has_children = bool(rows)
        if len(rows) > PAGE:
            rows[PAGE:] = [Row("more", view=Listing(counted(len(rows) - PAGE, "module"), rows[PAGE:]))]
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        rows += [Row(name, tensor, _member_expression(module, expression, name)) for name, tensor in own]
        for kind, tensors in (("parameter", self._parameters), ("buffer", self._buffers)):
            if has_children and tensors:
                rows.append(Row(f"{kind}s", view=Listing(counted(len(tensors), "tensor"), self._rows(kind))))
        if any(gradient_of(parameter) is not None for _, parameter in self._parameters):
            rows.append(Row("gradient norms", view=Computed(self._gradient_norms)))
        health = reader.health(self._tensors())
        if health.spoiled or health.unchecked:
            rows.append(Row("non-finite", view=Computed(self._spoiled)))
        public = {
            name: value for name, value in vars(module).items() if not name.startswith("_") and name != "training"
        }
        rows += [
            Row(name, value, attribute(expression, name))
            for name, value in public.items()
            if not inspect.isroutine(value)
        ]
        return [*rows, raw_row(module, expression)]

    @once
    def _modules(self) -> list[tuple[str, Module]]:
        return list(Module.named_modules(self._module))

    @once
    def _parameters(self) -> list[tuple[str, Tensor]]:
        return list(Module.named_parameters(self._module))

    @once
    def _buffers(self) -> list[tuple[str, Tensor]]:
        return list(Module.named_buffers(self._module))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._parameters
        yield from self._buffers
        for name, parameter in self._parameters:
            if (gradient := gradient_of(parameter)) is not None:
                yield f"{name}.grad", gradient

    def _size(self) -> str:
        made = [parameter for _, parameter in self._parameters if not torch.nn.parameter.is_lazy(parameter)]
        frozen = sum(parameter.numel() for parameter in made if not parameter.requires_grad)
        remarks = [f"{_rounded(frozen)} frozen"] if frozen else []
        remarks += ["some lazy"] if len(made) < len(self._parameters) else []
        total = _rounded(sum(parameter.numel() for parameter in made))
        return f"{total} params" + (f" ({', '.join(remarks)})" if remarks else "")

    def _mode(self) -> str:
        training = getattr(self._module, "training", False)  # A frozen TorchScript module has no mode.
        mode, other = ("train", "eval") if training else ("eval", "train")
        others = sum(getattr(module, "training", training) != training for _, module in self._modules)
        return f"{mode} ({others} in {other})" if others else mode

    @once
    def _expressions(self) -> dict[str, str | None]:
        """The expression for each module inside, by dotted name."""
        expressions = {"": self._place.expression}
        for path, module in self._modules:
            for position, (name, _) in enumerate(children_of(module)):
                expression = _child_expression(module, expressions.get(path), name, position)
                expressions[f"{path}.{name}".removeprefix(".")] = expression
        return expressions

    def _rows(self, kind: str) -> list[Row]:
        owners = dict(self._modules)
        rows = []
        for name, tensor in self._parameters if kind == "parameter" else self._buffers:
            path, _, member = name.rpartition(".")
            rows.append(Row(name, tensor, _member_expression(owners[path], self._expressions[path], member)))
        return rows

    def _gradient_rows(self) -> list[Row]:
        gradients = (
            (row, gradient_of(parameter))
            for row, (_, parameter) in zip(self._rows("parameter"), self._parameters, strict=True)
        )
        return [Row(row.name, gradient, extended(row.expression, ".grad")) for row, gradient in gradients]

    def _gradient_norms(self, reader: Reader) -> View | None:
        measured, absent = [], []
        for row in self._gradient_rows():
            if row.value is None:
                absent.append(row)
                continue
            statistics = reader.statistics(row.value, SUMMARY)
            if statistics is None:
                return None
            norm = math.nan if statistics.nan else math.inf if statistics.inf else statistics.norm
            if statistics.count:
                line = " ".join([number(norm), *(f"({count})" for count in nonfinite_counts(statistics))])
                view = _Gradient(line, row.value, Place(row.expression, self._place.frame))
                measured.append((norm, Row(row.name, row.value, row.expression, view)))
        if not measured:
            return Label("no values")
        measured.sort(key=lambda entry: (not math.isnan(entry[0]), 0 if math.isnan(entry[0]) else -entry[0]))
        norms = [norm for norm, _ in measured]
        total = math.nan if math.isnan(norms[0]) else math.hypot(*norms)
        line = f"total {number(total)} · worst {measured[0][1].name} {number(norms[0])}"
        return Listing(
            line + (f" · {len(absent)} with none" if absent else ""), [*(row for _, row in measured), *absent]
        )

    def _spoiled(self, reader: Reader) -> View | None:
        health = reader.health(self._tensors())
        if health.unchecked:
            return None
        gradients = [Row(f"{row.name}.grad", row.value, row.expression) for row in self._gradient_rows()]
        rows = {row.name: row for row in (*self._rows("parameter"), *self._rows("buffer"), *gradients)}
        return Listing(next(iter(health.warning()), "none"), [rows[name] for _, name in health.spoiled])


class _Gradient(TensorView):
    """A gradient whose row shows its norm."""

    def __init__(self, line: str, value: object, place: Place) -> None:
        super().__init__(value, place)
        self._line = line

    def text(self, reader: Reader) -> Text:
        return Text(self._line)


def _child_expression(parent: Module, expression: str | None, name: str, position: int) -> str | None:
    if isinstance(parent, _INDEXED) and name.isdigit():
        return keyed(expression, position)
    return _member_expression(parent, expression, name)


def _member_expression(owner: Module, expression: str | None, name: str) -> str | None:
    if isinstance(owner, torch.nn.ParameterList) and name.isdigit():
        return keyed(expression, int(name))
    return keyed(expression, name) if isinstance(owner, _KEYED) and name in owner else attribute(expression, name)


def _rounded(count: int) -> str:
    if count < 10**6:
        return f"{count:,}"
    return f"{count / 1e6:.4g}M" if count < 999_950_000 else f"{count / 1e9:.4g}B"
