"""Peers over standard streams and sockets."""

import asyncio
import contextlib
import os
import threading

from .framing import CHUNK_BYTES, MAX_MESSAGE_BYTES
from .peer import Peer

LOOPBACK = "127.0.0.1"
EDITOR = "the editor"


def stream_peer(
    name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limit: int = MAX_MESSAGE_BYTES
) -> Peer:
    return Peer(name, reader, writer.write, writer.close, limit)


def stdio_peer() -> Peer:
    """Reads on a thread, because asyncio can watch neither a file nor a pipe on Windows."""
    loop = asyncio.get_running_loop()
    inbox = asyncio.StreamReader()
    output = open(os.dup(1), "wb")  # noqa: SIM115 - closed with the peer
    # A stray print must not break the protocol.
    os.dup2(2, 1)

    def pump() -> None:
        # The loop may have closed by the time that more input comes.
        with contextlib.suppress(RuntimeError):
            with contextlib.suppress(OSError):
                while data := os.read(0, CHUNK_BYTES):
                    loop.call_soon_threadsafe(inbox.feed_data, data)
            loop.call_soon_threadsafe(inbox.feed_eof)

    def write(data: bytes) -> None:
        output.write(data)
        output.flush()

    threading.Thread(target=pump, name="stdin", daemon=True).start()
    return Peer(EDITOR, inbox, write, output.close)
