"""Messages to the editor, and the end of the connection."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from .names import (
    PROCESSOR,
    QUEUED,
    READER,
    current_debugger,
    get,
    wrap,
)


def send_event(name: str, body: dict[str, Any]) -> None:
    _send({"type": "event", "event": name, "body": body})


def _send(message: dict[str, Any]) -> None:
    get("pydevd:send_json_message")(message)


def send_without_delay() -> None:
    """pydevd writes header and body apart, so Nagle's algorithm holds each reply 40 ms. Only speed is at stake."""
    with contextlib.suppress(AttributeError, OSError):
        current_debugger().writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def answer_failed_requests() -> None:
    """As it comes, pydevd drops the connection when a handler raises, and never answers `exit()` in the console."""

    def answer(original: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
        candidates = (*arguments, *(getattr(owner, "args", None) or ()))
        request = next((each for each in candidates if getattr(each, "type", None) == "request"), None)
        try:
            return original(owner, *arguments)
        except (Exception, SystemExit) as error:
            if request is None:
                raise
            failure = {"success": False, "message": f"{type(error).__name__}: {error}", "body": {}}
            _send({"type": "response", "request_seq": request.seq, "command": request.command, **failure})
            return None

    wrap(QUEUED, "do_it", answer)
    for name in dir(get(PROCESSOR)):
        if name.startswith("on_") and name.endswith("_request"):
            wrap(PROCESSOR, name, answer)


def on_detach(callback: Callable[[], None]) -> None:
    """Calls back when the editor disconnects, before stopped threads resume."""

    def on_disconnect(original: Callable[..., None], debugger: Any) -> None:
        callback()
        original(debugger)

    wrap("pydevd:PyDB", "on_disconnect", on_disconnect)


def on_connection_lost(callback: Callable[[], None]) -> None:
    """Calls back when debugpy's own adapter has gone, though not when the program is ending anyway."""

    def on_close(original: Callable[..., None], reader: Any) -> None:
        debugger = current_debugger()
        if debugger is not None and debugger.reader is reader and not debugger.pydb_disposed:
            callback()
        original(reader)

    wrap(READER, "_terminate_on_socket_close", on_close)
