"""How a subcommand ends."""

BAD_INPUT = 2
FOUND = 3


class CommandError(Exception):
    """A wrong call or bad input. The entry point prints it as one message and exits with `BAD_INPUT`."""
