from pathlib import Path

import pytest

from tests.support.dap import Client

PLAYGROUND = Path(__file__).parent / "programs" / "playground.py"


class Playground:
    """A session that is parked on the first line of a step between tests, with no tensor breakpoint set."""

    def __init__(self, client):
        self.client = client
        self.stop = client.wait_for_stop()
        self._heard = 0

    def set_lines(self, *breakpoints):
        return self.client.set_breakpoints(*breakpoints, "top")[:-1]

    def go(self, command="continue"):
        self.stop = self.stop.step(command)
        return self.stop

    def run_step(self):
        """The line and the reason of each stop until the next step begins."""
        stops = []
        while not self.go().is_at("top") or self.stop.hit:
            stops.append((self.stop.line, self.stop.reason))
        return stops

    def new_output(self):
        # The answer comes after whatever the program has sent.
        self.stop.console("0")
        output = self.client.output()
        news, self._heard = output[self._heard :], len(output)
        return news

    def reset(self):
        self.set_lines()
        self.client.request("setFunctionBreakpoints", breakpoints=[])
        self.client.request("setDataBreakpoints", breakpoints=[])
        self.client.request("setExceptionBreakpoints", filters=[])
        self.client.console(".clear")
        self.client.console(".scope clear")
        assert self.run_step() == []
        self.new_output()


@pytest.fixture(scope="session")
def _playground():
    with Client() as client:
        client.launch(PLAYGROUND, breakpoints=["top"], filters=[])
        yield Playground(client)


@pytest.fixture
def playground(_playground):
    _playground.reset()
    return _playground
