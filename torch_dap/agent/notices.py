"""What the agent says in the editor's console."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator

from . import pydevd_internals

_said: set[object] = set()


def tell(text: str) -> None:
    if threading.main_thread().is_alive():
        pydevd_internals.send_event("output", {"category": "important", "output": f"torch-dap: {text}\n"})
    else:  # The program is ending, and pydevd may close before it has sent an event.
        print(f"torch-dap: {text}", file=sys.stderr, flush=True)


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
