"""The wire side of the test client, written apart from the product's so that a mistake cannot cancel out."""

import itertools
import json
import os
import threading

from tests.support.dap_schema import violations

PATIENCE = float(os.environ.get("TORCH_DAP_TEST_PATIENCE", "120"))


class Refused(Exception):
    """An error response."""


def frame(message):
    body = message if isinstance(message, bytes) else json.dumps(message, ensure_ascii=False).encode()
    return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


class Connection:
    """Keeps every message that arrives, in `log`, and lets a test wait for one."""

    def __init__(self, reader, writer, on_message):
        self.log = []
        self.violations = []
        self.ended = False
        self._writer = writer
        self._numbers = itertools.count(1)
        self._unread_events = []
        self._responses = {}
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        threading.Thread(target=self._read, args=(reader, on_message), daemon=True).start()

    def write(self, data):
        with self._writing:
            self._writer.write(data)
            self._writer.flush()

    def send(self, message):
        number = next(self._numbers)
        self.write(frame({"seq": number, **message}))
        return number

    def wait_for_response(self, number, timeout=PATIENCE):
        return self._wait(lambda: self._responses.pop(number, None), f"the response to request {number}", timeout)

    def wait_for_event(self, names, test, timeout):
        """The oldest such event that no earlier wait has returned."""

        def take():
            for index, event in enumerate(self._unread_events):
                if event["event"] in names and test(event.get("body", {})):
                    return self._unread_events.pop(index)
            return None

        return self._wait(take, f"an event {names}", timeout)

    def wait_for_start(self, number):
        """Whether `initialized` came before the response to that request. The response is left to be waited for."""

        def take():
            for message in self.log:
                if message.get("event") == "initialized" or message.get("request_seq") == number:
                    return message["type"] == "event"
            return None

        return self._wait(take, "initialized", PATIENCE)

    def wait_for_end(self):
        self._wait(lambda: self.ended or None, "the end", PATIENCE)

    def _wait(self, take, what, timeout):
        found = None

        def settled():
            nonlocal found
            found = take()
            return found is not None or self.ended

        with self._changed:
            self._changed.wait_for(settled, timeout)
        if found is None:
            recent = "\n".join(json.dumps(message)[:1500] for message in self.log[-15:])
            raise AssertionError(f"{'The connection ended' if self.ended else 'Timed out'} before {what}.\n{recent}")
        return found

    def _read(self, reader, on_message):
        try:
            while header := reader.readline():
                length = int(header.removeprefix(b"Content-Length:"))
                reader.readline()
                message = json.loads(reader.read(length), parse_constant=self.violations.append)
                self.violations += violations(message)
                on_message(message)
                with self._changed:
                    self.log.append(message)
                    if message["type"] == "response":
                        self._responses[message["request_seq"]] = message
                    elif message["type"] == "event":
                        self._unread_events.append(message)
                    self._changed.notify_all()
        except ConnectionError:
            pass  # The other side was killed, which some tests do.
        finally:
            with self._changed:
                self.ended = True
                self._changed.notify_all()
