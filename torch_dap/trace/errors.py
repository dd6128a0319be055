"""The one error that recording and reading raise."""


class TraceError(ValueError):
    """A trace cannot be written, read or asked this. The message names the cause."""
