"""Serves sessions on standard streams or on a loopback port."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable

from .framing import FramingError
from .routes import ROUTES
from .session import Session
from .transports import EDITOR, LOOPBACK, stdio_peer, stream_peer


async def serve_stdio() -> None:
    """One session. Raises `FramingError` after it has ended, if that is what ended it."""
    session = Session(stdio_peer(), ROUTES)
    _on_signal(session.finish)
    await session.serve()


async def serve_port(port: int) -> None:
    """Any number of sessions, until a signal comes."""
    sessions: dict[Session, asyncio.Task[None]] = {}

    async def serve(session: Session) -> None:
        try:
            await session.serve()
        except FramingError as error:
            print(f"torch-dap adapter: a session ended, because {error}.", file=sys.stderr)
        del sessions[session]

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        session = Session(stream_peer(EDITOR, reader, writer), ROUTES)
        sessions[session] = asyncio.create_task(serve(session))

    listener = await asyncio.start_server(accept, LOOPBACK, port)
    signalled = asyncio.Event()
    _on_signal(signalled.set)
    print(f"torch-dap adapter: listening on {LOOPBACK}:{listener.sockets[0].getsockname()[1]}", file=sys.stderr)
    await signalled.wait()
    listener.close()
    for session in sessions:
        session.finish()
    await asyncio.gather(*sessions.values())


def _on_signal(callback: Callable[[], None]) -> None:
    # Windows has no such handlers. There the adapter just dies, and debugpy cleans up when its input ends.
    with contextlib.suppress(NotImplementedError):
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, callback)
