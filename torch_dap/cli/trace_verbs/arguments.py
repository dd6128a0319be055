"""The arguments that the verbs share."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...trace.reader import DEFAULT_MEMORY_LIMIT, Trace
from .output import progress_bar

_FILTERS = ("name", "stack", "regex", "ignore_case", "step", "rank", "slot")


class Verb(NamedTuple):
    purpose: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


def add_trace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="DIR", help="the folder that --record wrote")
    parser.add_argument(
        "--memory-limit", metavar="SIZE", default=DEFAULT_MEMORY_LIMIT, help="the most to use (default: %(default)s)"
    )


def add_json(parser: argparse.ArgumentParser, what: str = "write one JSON object a line") -> None:
    parser.add_argument("--json", metavar="FILE", nargs="?", const="-", help=f"{what} to FILE, or to standard output")


def add_fields(parser: argparse.ArgumentParser, default: tuple[str, ...]) -> None:
    listed = ",".join(default)
    parser.add_argument("--fields", metavar="A,B", default=listed, help=f"`info` lists them (default: {listed})")


def add_paths(parser: argparse.ArgumentParser, what: str = "globs on paths, such as 'forward/**/softmax'") -> None:
    # With "*", argparse would not take a glob that follows an option.
    parser.add_argument("paths", metavar="GLOB", nargs="+", default=[], help=f"{what} (default: all)").required = False


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("selection")
    group.add_argument("--name", metavar="TEXT", help="text in the path, operation, module or parameter")
    group.add_argument("--stack", metavar="TEXT", help="text in a frame: FILE:LINE in FUNCTION: CODE")
    group.add_argument("--regex", action="store_true", help="--name and --stack are regular expressions")
    group.add_argument("-i", "--ignore-case", action="store_true", help="in globs, --name and --stack")
    group.add_argument("--step", metavar="STEPS", help="one step or a slice, such as 5, 10:20 or -1")
    group.add_argument("--rank", type=int, help="only this rank")
    group.add_argument("--slot", type=int, help="only this output of each operation, from 0")


def filters(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in _FILTERS}
    return {name: value for name, value in given.items() if value is not None and value is not False}


@contextlib.contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Trace]:
    """The trace, with a progress bar for as long as the block lasts."""
    with progress_bar(arguments.verb) as on_progress:
        yield Trace(arguments.trace, arguments.memory_limit, on_progress)
