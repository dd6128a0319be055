"""`torch-dap trace VERB DIR`: question a recorded run."""

import argparse
import os
import sys

from ..trace.errors import TraceError
from .status import CommandError
from .trace_verbs import files, searches, tables

_VERBS = {**tables.VERBS, **searches.VERBS, **files.VERBS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, verb in _VERBS.items():
        verb.add_arguments(verbs.add_parser(name, help=verb.purpose, description=verb.purpose, allow_abbrev=False))


def run(arguments: argparse.Namespace) -> int:
    try:
        status = _VERBS[arguments.verb].run(arguments)
        sys.stdout.flush()
        return status
    except TraceError as error:
        raise CommandError(str(error)) from error
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
