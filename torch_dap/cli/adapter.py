"""`torch-dap adapter`: the Debug Adapter Protocol, for an editor."""

import argparse
import asyncio

from ..adapter.framing import FramingError
from ..adapter.server import serve_port, serve_stdio
from .status import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, metavar="N", help="listen on this loopback port (0 picks one) instead of standard input"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.port is None:
        try:
            asyncio.run(serve_stdio())
        except FramingError as error:
            raise CommandError(f"the session ended, because {error}.") from None
    else:
        try:
            asyncio.run(serve_port(arguments.port))
        except (OSError, OverflowError) as error:
            raise CommandError(f"cannot listen on port {arguments.port}: {error}") from None
    return 0
