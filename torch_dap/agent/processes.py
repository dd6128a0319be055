"""Names for the sessions of child processes."""

import os


def name_of_child(pid: int) -> str | None:
    """None for multiprocessing's resource tracker. Only Linux shows enough of another process to tell a rank."""
    if any(b"multiprocessing.resource_tracker" in word for word in _read(pid, "cmdline")):
        return None
    rank = next((entry[5:].decode(errors="replace") for entry in _read(pid, "environ") if entry[:5] == b"RANK="), None)
    # A rank's workers inherit its variables.
    if rank is not None and "RANK" not in os.environ:
        return f"rank {rank}"
    return f"Subprocess {pid}"


def _read(pid: int, name: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []
