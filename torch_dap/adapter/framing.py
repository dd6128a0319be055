"""DAP's wire format: a Content-Length header, an empty line, and that many bytes of JSON."""

import json
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_HEADER_BYTES = 1024
CHUNK_BYTES = 2**16

_END_OF_HEADER = b"\r\n\r\n"


class FramingError(Exception):
    """The stream cannot be cut into messages any more."""


class Decoder:
    """Cuts a byte stream into message bodies, however it arrives."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._length: int | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while True:
            if self._length is None:
                self._length = self._take_header()
            if self._length is None or len(self._buffer) < self._length:
                return
            body = bytes(self._buffer[: self._length])
            del self._buffer[: self._length]
            self._length = None
            yield body

    def _take_header(self) -> int | None:
        end = self._buffer.find(_END_OF_HEADER, 0, MAX_HEADER_BYTES)
        if end < 0:
            if len(self._buffer) >= MAX_HEADER_BYTES:
                raise FramingError(f"no header ends within {MAX_HEADER_BYTES} bytes")
            return None
        header = bytes(self._buffer[:end])
        del self._buffer[: end + len(_END_OF_HEADER)]
        for line in header.split(b"\r\n"):
            name, _, value = line.partition(b":")
            if name.strip().lower() == b"content-length" and value.strip().isdigit():
                if int(value) > self._limit:
                    raise FramingError(f"a message of {int(value)} bytes is over the limit of {self._limit}")
                return int(value)
        raise FramingError(f"the header {header[:80]!r} has no valid Content-Length")


def read_bodies(stream: BufferedIOBase) -> Iterator[bytes]:
    """The bodies on a blocking stream, until it ends."""
    decoder = Decoder()
    while data := stream.read1(CHUNK_BYTES):
        yield from decoder.feed(data)


def decode(body: bytes | str) -> Json:
    """Raises `ValueError` unless `body` is a JSON object. NaN and Infinity become null: editors refuse them."""
    try:
        message = json.loads(body, parse_constant=lambda _: None)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(message, dict):
        raise ValueError("it is not a JSON object")
    return message


def encode(message: Json) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode("ascii")
    return b"Content-Length: %d%b%b" % (len(body), _END_OF_HEADER, body)
