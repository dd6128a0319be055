"""A column meets a row in the loss, so every prediction is compared with every target.

A tensor of shape `[N, 1]` meets one of shape `[N]` in one of torch's losses, such as `mse_loss`. Or they meet in
arithmetic where only one of them needs a gradient, and the `[N, N]` result goes through elementwise operations into a
mean or a sum in the loss. Or neither needs a gradient, as in `reward + gamma * next_value`, and plain arithmetic makes
the table the target, or the advantage, of one prediction for each sample.

It is quiet where both sides are learnt, as in a ranking loss, where the table meets another table, as pairwise
distances do, and about pairwise weights, such as a kernel's. A column that was made by `unsqueeze`, `None` or a view
counts as meant, unless one of torch's losses has to broadcast because of it. So do predictions that the program
expands to fit a table of targets.

Example:
    predictions = model(inputs)  # [N, 1]
    loss = (predictions - targets).pow(2).mean()  # targets is [N]

Fix: Squeeze the column, so that both sides have the same shape.
"""

from dataclasses import dataclass, replace

from torch import Tensor, strided

from .....tensors.torch_internals import base_of
from ....base.stacks import Site
from ....ops.operation import Operation
from ....ops.table import tensors_in
from ....ops.training import Backward
from ..observed.program import Observed
from ..observed.tables import Labels, storage_of
from ..rule import SilentRule

_SUMS = ("add", "sub", "rsub")
_ARITHMETIC = (*_SUMS, "mul", "div")
_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_COPIES = ("to_copy", "clone", "cat")
_PLAIN = (*_ARITHMETIC, *_COPIES, "neg")


@dataclass(frozen=True)
class _Table:
    site: Site
    size: int
    #: It has been summed up into one number.
    reduced_at: Site | None = None
    #: Neither side needed a gradient, as with a target.
    is_data: bool = False
    has_made_column: bool = False
    #: Something was added, as in a target or an advantage. A bare product is a mask, a weight or a cost for each pair.
    is_sum: bool = False
    #: It multiplies the predictions, as an advantage does.
    is_weight: bool = False
    #: For data, the axis of the predictions that it has met.
    learnt_axis: int | None = None


class LossBroadcast(SilentRule):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._tables: Labels[frozenset[_Table]] = Labels()
        self._made_columns: Labels[bool] = Labels()
        self._expanded: Labels[bool] = Labels()
        self._said: set[Site] = set()

    def operation(self, operation: Operation) -> None:
        result = operation.result
        if not isinstance(result, Tensor) or result.is_nested:
            return
        if operation.info.is_view:
            if result.shape[1:] == (1,) and not operation.args[0].is_nested and operation.args[0].dim() == 1:
                self._made_columns.set(result, True)
            if operation.name == "expand" and operation.args[0].requires_grad and not _is_in_a_loss(operation, depth=2):
                self._expanded.set(result, True)
            return
        inputs = [each for each in tensors_in(operation.args) if not each.is_nested]
        tables = self._passed_on(operation, inputs, result) if self._tables else set()
        if result.dim() == 2 and result.shape[1] == 1:
            if (operation.info.is_pointwise or operation.name in _COPIES) and any(map(self._is_made_column, inputs)):
                self._made_columns.set(result, True)
        elif len(inputs) == 2 and (table := self._table_made_by(operation, inputs, result)):
            tables.add(table)
        if tables:
            self._tables.set(result, frozenset(tables))

    def before_backward(self, backward: Backward) -> None:
        tables = {table for loss in backward.losses for table in self._tables.get(loss) or ()}
        for table in sorted(tables, key=lambda each: each.site.stack.places[0].line):
            # Predictions on both of its axes make pairs, though they meet it one after the other.
            axes = {each.learnt_axis for each in tables if each.site is table.site} - {None}
            if table.reduced_at and len(axes) < 2 and table.site not in self._said:
                self._said.add(table.site)
                size = table.size
                self.warn(
                    f"Shapes [{size}, 1] and [{size}] broadcast to [{size}, {size}]",
                    table.site,
                    "Each sample is paired with every other, and the whole table goes into the loss.",
                    [("summed up by", table.reduced_at)],
                )

    def _table_made_by(self, operation: Operation, inputs: list[Tensor], result: Tensor) -> _Table | None:
        size = inputs[0].shape[0] if inputs[0].dim() else 0
        if size < 2 or not (operation.name in _ARITHMETIC or operation.name in _LOSSES):
            return None
        if all(each.shape == (size, size) for each in inputs):  # Torch's losses expand both sides first.
            if {_axis_of(each, size) for each in inputs} == {0, 1} and _is_in_a_loss(operation):
                return _Table(operation.site, size, operation.site if result.numel() == 1 else None)
            return None
        row, column = sorted(inputs, key=Tensor.dim)
        if (row.shape, column.shape) != ((size,), (size, 1)) or (row.requires_grad and column.requires_grad):
            return None
        if row.requires_grad or column.requires_grad:
            return None if self._is_made_column(column) else _Table(operation.site, size)
        if storage_of(row) is storage_of(column):  # All pairs of one quantity.
            return None
        is_made, is_sum = self._is_made_column(column), operation.name in _SUMS
        return _Table(operation.site, size, is_data=True, has_made_column=is_made, is_sum=is_sum)

    def _is_made_column(self, tensor: Tensor) -> bool:
        if tensor.dim() != 2 or tensor.shape[1] != 1:
            return False
        return base_of(tensor).shape[-1:] != (1,) or bool(self._made_columns.get(tensor))

    def _passed_on(self, operation: Operation, inputs: list[Tensor], result: Tensor) -> set[_Table]:
        labels = [self._tables.get(each) for each in inputs]
        found = {table for label in labels for table in label or ()}
        tables = {table for table in found if table.reduced_at}
        for table in found - tables:
            is_loss = _is_in_a_loss(operation)
            squares = [
                label or frozenset()
                for each, label in zip(inputs, labels, strict=True)
                if each.shape == (table.size, table.size) and not (is_loss and _axis_of(each, table.size) is not None)
            ]
            if not all(any(other.is_data == table.is_data for other in label) for label in squares):
                continue  # It meets another table.
            if table.is_data and any(each.requires_grad and self._expanded.get(each) for each in inputs):
                continue
            passed = _with_predictions(table, operation, inputs, len(squares)) if table.is_data else table
            if passed and operation.name in ("mean", "sum", *_LOSSES) and result.numel() == 1:
                tables.add(replace(passed, reduced_at=operation.site))
            elif passed and (operation.info.is_pointwise or operation.name in (*_COPIES, *_LOSSES)):
                tables.add(passed)
        return tables


def _with_predictions(table: _Table, operation: Operation, inputs: list[Tensor], squares: int) -> _Table | None:
    """What a table of data is after this operation. None once it shows that the pairs are meant."""
    axes = {table.learnt_axis, *(_axis_of(each, table.size) for each in inputs if each.requires_grad)} - {None}
    if table.learnt_axis is not None:
        # PPO takes the smaller of two products. Any other function of them is a kernel with a learnt width.
        is_kernel = table.is_weight and operation.name not in (*_PLAIN, "minimum", "maximum", "mean", "sum")
        return table if len(axes) == 1 and not is_kernel else None
    is_loss = _is_in_a_loss(operation)
    # Any other function of the pairs, such as a square or a sign, makes weights or a mask.
    is_plain = operation.name in _PLAIN and not (operation.name == "mul" and squares > 1)
    if not axes:
        return replace(table, is_sum=table.is_sum or operation.name in _SUMS) if is_plain else None
    is_compared = is_loss or (is_plain and table.is_sum and not table.has_made_column and operation.name != "div")
    if len(axes) > 1 or not is_compared:
        return None
    return replace(table, learnt_axis=axes.pop(), is_weight=operation.name == "mul" and not is_loss)


def _axis_of(tensor: Tensor, size: int) -> int | None:
    """0 for a column and 1 for a row, even if it has been expanded."""
    if tensor.shape == (size, size) and tensor.layout is strided:
        return 1 - tensor.stride().index(0) if tensor.stride().count(0) == 1 else None
    return 0 if tensor.shape == (size, 1) else 1 if tensor.shape in ((size,), (1, size)) else None


def _is_in_a_loss(operation: Operation, depth: int = 1) -> bool:
    return any(place.function in _LOSSES for place in operation.stack.places[:depth])
