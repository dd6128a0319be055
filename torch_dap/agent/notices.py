"""What the agent says in the editor's console."""

import contextlib
import traceback
from collections.abc import Iterator

from . import pydevd_internals

_said: set[object] = set()


def tell(text: str, category: str = "important") -> None:
    pydevd_internals.send_event("output", {"category": category, "output": f"torch-dap: {text}\n"})


def tell_once(key: object, text: str) -> None:
    if key not in _said:
        _said.add(key)
        tell(text)


def report_fault(error: Exception) -> None:
    """For a bug of ours: once for each place that raises."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    details = "".join(traceback.format_exception(error))
    tell_once((place.filename, place.lineno), f"A fault in the agent; the program goes on.\n{details}")


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Keeps a fault of ours out of the program and out of pydevd. Also a decorator."""
    try:
        yield
    except Exception as error:
        report_fault(error)


def forget() -> None:
    """A new editor has heard nothing yet."""
    _said.clear()
