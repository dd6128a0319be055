"""Ties a launched process to its debugger.

debugpy ends a launched program by its process group, which misses a child in a session of its own, as torchrun's are.
"""

import functools
import os

from . import pydevd_internals


@functools.cache
def end_with_debugger() -> None:
    if pydevd_internals.AGENT not in pydevd_internals.missing():
        pydevd_internals.on_connection_lost(lambda: os._exit(1))
