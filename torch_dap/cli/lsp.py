"""`torch-dap lsp`: the language server, on standard input and output."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Several editors add this by themselves.
    parser.add_argument("--stdio", action="store_true", help="speak on standard input and output (the default)")


def run(arguments: argparse.Namespace) -> int:
    from ..lsp.server import server

    server.start_io()
    return 0
