"""The row that says which line a tensor's NaN or Inf came from."""

from torch import Tensor

from ...engine.core import get_engine
from .view import Label, Row, fact


def origin_row(tensor: Tensor) -> Row | None:
    origin = get_engine().origin_of(tensor)
    if origin is None:
        return None
    details = {
        "cause": origin.cause,
        "operation": origin.op,
        "phase": origin.phase,
        "module": origin.module,
        "address": origin.address,
        **{f"operand {operand.name}": operand.summary for operand in origin.inputs},
    }
    rows = [fact(name, line) for name, line in details.items() if line]
    where = f"{origin.place}{', in its backward' if origin.phase == 'backward' else ''}"
    return Row("origin", view=Label(f"{where}: {origin.cause or origin.op}", lambda reader: rows))
