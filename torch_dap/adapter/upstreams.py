"""What can stand behind the adapter: debugpy, a replay, or a socket."""

import asyncio
import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from .framing import Json
from .peer import Peer, RequestError
from .transports import stream_peer

# The cap on a message guards against an editor gone wrong. A program's values may be far larger.
_LIMIT = 2**31
_CONNECT_SECONDS = 15
_DISCONNECT_SECONDS = 8
_EXIT_SECONDS = 2


class Upstream:
    def __init__(self, peer: Peer, process: asyncio.subprocess.Process | None = None) -> None:
        self.peer = peer
        self._process = process
        self._ending: asyncio.Task[None] | None = None

    @property
    def ending(self) -> bool:
        return self._ending is not None

    async def end(self, arguments: Json) -> None:
        """Disconnects, and leaves no process of ours. A second call waits for the first."""
        if self._ending is None:
            self._ending = asyncio.create_task(self._end(arguments))
        await asyncio.shield(self._ending)

    async def _end(self, arguments: Json) -> None:
        # An upstream that is dead or stuck cannot answer; closing the connection ends its session as well.
        with contextlib.suppress(RequestError, TimeoutError):
            await asyncio.wait_for(self.peer.request("disconnect", arguments), _DISCONNECT_SECONDS)
        self.peer.close()
        if self._process is None:
            return
        try:
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        except TimeoutError:
            # Not its group: debugpy's launcher is there, and must live to end the program.
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


def debugpy_folder() -> Path:
    spec = importlib.util.find_spec("debugpy")
    if spec is None or spec.origin is None:
        raise RequestError(f"debugpy is not installed for {sys.executable}: reinstall torch-dap.")
    return Path(spec.origin).parent


async def start_debugpy() -> Upstream:
    # Run as a folder, it finds its own package, so the program inherits no change to PYTHONPATH.
    folder = str(debugpy_folder() / "adapter")
    # It logs every failed request there, and would block on an editor that does not read.
    return await _start("debugpy", [folder], stderr=asyncio.subprocess.DEVNULL)


async def start_replay() -> Upstream:
    home = str(Path(__file__).parents[2])
    search_path = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path}
    return await _start("the replay", ["-P", "-m", "torch_dap.cli.replay"], env=environment)


async def dial(host: str, port: int) -> Upstream:
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_SECONDS)
    except (OSError, ValueError, OverflowError) as error:
        reason = str(error) or "no answer"
        raise RequestError(f"Cannot connect to {host}:{port} ({reason}). Is the program listening there?") from None
    return Upstream(stream_peer("debugpy", reader, writer, _LIMIT))


async def _start(name: str, arguments: list[str], **options: Any) -> Upstream:
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        # Otherwise debugpy's launcher takes the terminal away from an editor that runs in one.
        start_new_session=True,
        **options,
    )
    assert process.stdout is not None and process.stdin is not None
    return Upstream(stream_peer(name, process.stdout, process.stdin, _LIMIT), process)
