"""One end of a DAP connection: numbers what is sent, and pairs responses with requests."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable

from .framing import CHUNK_BYTES, MAX_MESSAGE_BYTES, Decoder, Json, decode, encode


class RequestError(Exception):
    """A request failed. Raised in a handler, it becomes the error response."""

    def __init__(self, message: str, body: Json | None = None) -> None:
        super().__init__(message)
        self.body = body or {}


class Peer:
    def __init__(
        self,
        name: str,
        reader: asyncio.StreamReader,
        write: Callable[[bytes], object],
        close: Callable[[], object],
        limit: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self.name = name
        self.closed = False
        self._reader = reader
        self._write = write
        self._close = close
        self._decoder = Decoder(limit)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Json]] = {}

    async def messages(self) -> AsyncIterator[Json]:
        """The requests and events that arrive. Responses go to whoever awaits them."""
        while data := await self._read():
            for body in self._decoder.feed(data):
                try:
                    message = decode(body)
                except ValueError as error:
                    self.tell(f"A message was dropped, since it cannot be read: {error}.")
                    continue
                if message.get("type") == "response":
                    self._settle(message)
                else:
                    yield message
                # Whoever was woken runs before the next message is read, which keeps their order.
                await asyncio.sleep(0)

    def request(self, command: str, arguments: Json) -> asyncio.Future[Json]:
        """Sends at once. The future gives the response's body, or raises `RequestError`."""
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        number = self._send({"type": "request", "command": command, "arguments": arguments})
        if self.closed:
            answer.set_exception(self._gone())
        else:
            self._waiting[number] = answer
        return answer

    def respond(self, request: Json, outcome: Json | RequestError) -> None:
        number, command = request.get("seq"), request.get("command")
        response = {
            "type": "response",
            "request_seq": number if type(number) is int else 0,
            "command": command if isinstance(command, str) else "",
        }
        if isinstance(outcome, RequestError):
            self._send({**response, "success": False, "message": str(outcome), "body": outcome.body})
        else:
            self._send({**response, "success": True, "body": outcome})

    def event(self, name: str, body: Json | None = None) -> None:
        self._send({"type": "event", "event": name, "body": body or {}})

    def tell(self, text: str) -> None:
        """Shows a message of ours to the user."""
        self.event("output", {"category": "important", "output": f"torch-dap: {text}\n"})

    def close(self) -> None:
        """Fails every request that still waits. Safe to call twice."""
        if self.closed:
            return
        self.closed = True
        with contextlib.suppress(OSError):
            self._close()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(self._gone())
        self._waiting.clear()

    async def _read(self) -> bytes:
        try:
            return await self._reader.read(CHUNK_BYTES)
        except OSError:
            return b""

    def _send(self, message: Json) -> int:
        number = next(self._numbers)
        if not self.closed:
            try:
                self._write(encode({"seq": number, **message}))
            except OSError:
                self.close()
        return number

    def _settle(self, response: Json) -> None:
        number = response.get("request_seq")
        answer = self._waiting.pop(number, None) if isinstance(number, int) else None
        if answer is None or answer.done():
            return
        body = response.get("body")
        body = body if isinstance(body, dict) else {}
        if response.get("success"):
            answer.set_result(body)
        else:
            answer.set_exception(RequestError(str(response.get("message", "The request failed.")), body))

    def _gone(self) -> RequestError:
        return RequestError(f"The connection to {self.name} has ended.")
