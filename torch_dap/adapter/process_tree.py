"""Ends the descendants of a launched program.

debugpy kills the program's process group, which misses a child in a session of its own, as torchrun's ranks are. It
then waits for ever on the output that such a child holds open. Only Linux has /proc; elsewhere this finds nothing.
"""

import contextlib
import os
import signal
from collections import defaultdict
from pathlib import Path


def kill_descendants(program: int, launcher: str) -> None:
    """Does nothing unless `program` is a child of that launcher: its number may be from another machine, or reused."""
    parents = _parents()
    words = _read(parents[program], "cmdline").split(b"\0") if program in parents else []
    if os.path.normpath(launcher) not in (os.path.normpath(os.fsdecode(word)) for word in words):
        return
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    doomed = children.pop(program, [])
    for pid in doomed:
        doomed += children.pop(pid, [])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def _parents() -> dict[int, int]:
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    # The name before these fields may hold anything.
    fields = {pid: _read(pid, "stat").rpartition(b")")[2].split() for pid in pids}
    return {pid: int(rest[1]) for pid, rest in fields.items() if rest}


def _read(pid: int, name: str) -> bytes:
    try:
        return Path("/proc", str(pid), name).read_bytes()
    except OSError:
        return b""
