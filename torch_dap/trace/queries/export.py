"""`export`: operations, inputs, stacks and statistics as a workbook or as CSV files."""

import contextlib
import csv
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import TraceError
from ..events import Event, RecordedTensor
from .fields import FIELDS, is_missing
from .selection import Selection

Write = Callable[[str, Sequence[Any]], None]

_OF_EVENT = ("address", "step", "rank", "path", "op", "phase", "module", "param", "file", "line", "code")
_TIMES = ("started", "duration", "grad_norm", "change")
_OF_TENSOR = (
    *("dtype", "shape", "device", "nan_count", "posinf_count", "neginf_count", "min", "max", "absmin"),
    *("mean", "std", "rms", "norm", "zeros", "fingerprint", "new_nan", "new_inf", "kept"),
)
_HEADERS = {
    "operations": ("process", "event", *_OF_EVENT, *_TIMES, "stack"),
    "inputs": ("process", "event", "address", "position", "producer_event", "producer_address", *_OF_TENSOR),
    "stacks": ("process", "stack", "depth", "file", "line", "function", "code"),
    "statistics": ("process", "event", "address", "path", "slot", *_OF_TENSOR),
}
_SHEET_ROWS = 1_048_576
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def export(events: Iterable[Event], selection: Selection, target: Path, overwrite: bool) -> list[Path]:
    """`NAME.xlsx` is one workbook, `NAME.csv` that file and three beside it; anything else is a folder of CSV files."""
    suffix = target.suffix.lower()
    if suffix == ".xlsx":
        paths = [target]
    elif suffix == ".csv":
        paths = [target, *(target.with_name(f"{target.stem}-{table}.csv") for table in list(_HEADERS)[1:])]
    else:
        paths = [target / f"{table}.csv" for table in _HEADERS]
    for path in paths:
        if path.exists() and not overwrite:
            raise TraceError(
                f"{path} exists: choose another name, or ask to overwrite it (--overwrite, or overwrite=True)"
            )
    # Written under other names first, so that a failure leaves what was there.
    drafts = [path.with_name(f".{path.name}.part") for path in paths]
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with _workbook(drafts[0]) if suffix == ".xlsx" else _csv_files(drafts) as write:
            _write_rows(events, selection, write)
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:
        raise TraceError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()
    return paths


def _write_rows(events: Iterable[Event], selection: Selection, write: Write) -> None:
    def read(names: Sequence[str], event: Event, tensor: RecordedTensor | None = None) -> list[Any]:
        return [FIELDS[name].read(event, tensor) for name in names]

    stacks: set[tuple[str, int | None]] = set()
    for event in events:
        process, stack = event.part.name, event.site.stack
        write("operations", [process, event.id, *read(_OF_EVENT + _TIMES, event), stack])
        for position, tensor in enumerate(event.inputs):
            producer = tensor.producer
            source = [producer.id, producer.address] if producer else [None, None]
            write("inputs", [process, event.id, event.address, position, *source, *read(_OF_TENSOR, event, tensor)])
        for tensor in selection.outputs(event):
            which = [process, event.id, event.address, event.path, tensor.slot]
            write("statistics", [*which, *read(_OF_TENSOR, event, tensor)])
        if (process, stack) not in stacks:
            stacks.add((process, stack))
            for depth, frame in enumerate(event.stack):
                write("stacks", [process, stack, depth, *frame, event.part.code(frame)])


@contextlib.contextmanager
def _csv_files(paths: Sequence[Path]) -> Iterator[Write]:
    with contextlib.ExitStack() as files:
        writers = {}
        for (table, header), path in zip(_HEADERS.items(), paths, strict=True):
            writers[table] = csv.writer(files.enter_context(path.open("w", newline="", encoding="utf-8")))
            writers[table].writerow(header)
        yield lambda table, row: writers[table].writerow([_csv_cell(value) for value in row])


def _csv_cell(value: Any) -> Any:
    """A spreadsheet that opens a CSV file would run text that starts like a formula."""
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{value}"
    return None if is_missing(value) else str(list(value)) if isinstance(value, tuple) else value


@contextlib.contextmanager
def _workbook(path: Path) -> Iterator[Write]:
    import xlsxwriter  # Only here: a replay runs where it may not be installed.

    with path.open("wb") as file:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True})
        sheets: dict[str, Any] = {}
        counts = dict.fromkeys(_HEADERS, 0)

        def write(table: str, row: Sequence[Any]) -> None:
            page, line = divmod(counts[table], _SHEET_ROWS)
            counts[table] += 1
            if line == 0:
                sheets[table] = book.add_worksheet(f"{table} {page + 1}" if page else table)
                sheets[table].freeze_panes(1, 0)
                if page:
                    _write_cells(sheets[table], 0, _HEADERS[table])
                    return write(table, row)
            _write_cells(sheets[table], line, row)

        for table, header in _HEADERS.items():
            write(table, header)
        try:
            yield write
        finally:
            try:
                book.close()
            except xlsxwriter.exceptions.XlsxFileError as error:
                raise OSError(str(error)) from error


def _write_cells(sheet: Any, line: int, row: Sequence[Any]) -> None:
    """Each by its type: the library's own `write` would make formulas and links of text."""
    for column, value in enumerate(row):
        if isinstance(value, bool):
            sheet.write_boolean(line, column, value)
        elif isinstance(value, int | float) and math.isfinite(value):
            sheet.write_number(line, column, value)
        elif not is_missing(value):
            text = str(list(value) if isinstance(value, tuple) else value)
            # The library takes text between these tags for rich-text XML, and writes it unescaped.
            sheet.write_string(line, column, f"{text} " if text.startswith("<r>") else text)
