"""The statement that a gutter breakpoint is on, and the moment when a frame leaves it."""

import ast
import threading
from collections.abc import Callable
from types import FrameType

from . import line_events
from .errors import UserError


def locate(file: str, line: int) -> tuple[int, range]:
    """The line to use, and those of its statement. From a blank line or a comment it moves down, to the next code."""
    try:
        with open(file, "rb") as source:
            tree = ast.parse(source.read())
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}).") from None
    except (SyntaxError, ValueError):
        return line, range(line, line + 1)  # Python will say what is wrong with the file.
    spans = [_span(node) for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    span = min((span for span in spans if span.stop > line), key=lambda span: (span.start, len(span)), default=None)
    if span is None:
        raise UserError(f"There is no code at or after line {line}.")
    return max(line, span.start), span


def after(span: range, frame: FrameType, callback: Callable[[], None]) -> None:
    def check(current: FrameType, returning: bool) -> bool:
        if current is not frame or (frame.f_lineno in span and not returning):
            return False
        callback()
        return True

    line_events.wait_for_line(threading.get_ident(), (frame.f_code, span), [frame], check)


def _span(statement: ast.stmt) -> range:
    """Of a compound statement, only its header."""
    parts = [
        part
        for part in ast.iter_child_nodes(statement)
        if not isinstance(part, ast.stmt | ast.excepthandler | ast.match_case)
    ]
    if not hasattr(statement, "body") and not isinstance(statement, ast.Match):
        parts = [statement]
    ends = [getattr(node, "end_lineno", None) or 0 for part in parts for node in ast.walk(part)]
    return range(statement.lineno, max([statement.lineno, *ends]) + 1)
