"""The program's signal handlers run in the program, never inside the engine."""

import asyncio
import faulthandler
import gc
import os
import pickle
import signal
import sys
import time

import pytest
import torch

from tests.support.programs import watching
from torch_dap.engine.base import signals
from torch_dap.engine.check import Check, Hears, Needs, Requires
from torch_dap.engine.core import get_engine

SIGNAL = signal.SIGVTALRM


class Preempted(Exception):
    pass


@pytest.fixture(autouse=True)
def handlers_are_put_back():
    before = {number: signal.getsignal(number) for number in (SIGNAL, signal.SIGUSR1, signal.SIGUSR2)}
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def no_code_of_other_tests():
    """Python ignores what is raised in a finalizer, or in a callback of the collector such as Hypothesis leaves."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    gc.freeze()
    yield
    gc.unfreeze()
    gc.callbacks[:] = callbacks


def raising(kind):
    def handler(*_):
        raise kind

    return handler


def training():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(divisor=1):
        with torch.enable_grad():  # An exception inside `no_grad.__enter__` leaves it off, in plain Python too.
            optimizer.zero_grad()
            (model(torch.ones(8, 8)) * divisor / divisor).mean().backward()
            optimizer.step()

    step()
    return step


class Signalling(Check):
    """Signals arrive in the middle of an operation."""

    def __init__(self, *numbers):
        self.numbers = list(numbers)

    def needs(self, step):
        return Needs(Requires.OPERATIONS, Hears.ALL)

    def operation(self, operation):
        # Run as the engine's own code would be.
        exec("while numbers: kill(numbers.pop())", {"numbers": self.numbers, "kill": signal.raise_signal})


@pytest.mark.parametrize("kind", [Preempted, KeyboardInterrupt, SystemExit])
@pytest.mark.sampled(1)
def test_whatever_a_handler_raises_arrives_and_the_engine_still_sees(kind, no_code_of_other_tests):
    signal.signal(SIGNAL, raising(kind))
    with watching("harm") as seen:
        step = training()

        def train_for(seconds):
            """On Python 3.13, what is raised at the end of a loop can pass a `with` of the same function."""
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                step()
            step()

        for trial in range(60):
            with pytest.raises(kind):
                train_for(0.001 + trial * 0.0001)
        step()
        step(divisor=0)
    assert "/ divisor" in seen.hits[0].message


def test_a_handler_runs_once_after_the_operation_and_is_watched_with_autograd_on():
    weight, ran = torch.ones(2, requires_grad=True), []

    def handler(number, frame):
        ran.append((number, frame.f_code.co_name, (weight * 2).requires_grad, get_engine().muting.is_on))

    signal.signal(signal.SIGUSR1, handler)
    with watching("harm"):
        signal.signal(signal.SIGUSR2, handler)
        get_engine().add_observer(Signalling(signal.SIGUSR1, signal.SIGUSR2))
        torch.ones(2)
        assert sorted(number for number, *_ in ran) == [signal.SIGUSR1, signal.SIGUSR2]
    assert {each[2:] for each in ran} == {(True, False)}


def test_a_forward_that_waits_is_interrupted():
    class Waiting(torch.nn.Module):
        def forward(self):
            signal.raise_signal(signal.SIGUSR1)
            pytest.fail("the handler was put off")

    signal.signal(signal.SIGUSR1, raising(Preempted))
    with watching("harm"), pytest.raises(Preempted):
        torch.nn.Sequential(Waiting())[0]()


def test_an_engine_that_hangs_can_be_interrupted(monkeypatch):
    class Hanging(Signalling):
        def operation(self, operation):
            super().operation(operation)
            while True:
                time.sleep(0.001)

    monkeypatch.setattr(signals, "LONGEST_WAIT", 0.05)
    signal.signal(signal.SIGUSR1, raising(Preempted))
    with watching("harm"), pytest.raises(Preempted):
        get_engine().add_observer(Hanging(signal.SIGUSR1))
        torch.ones(2)


def test_an_event_loop_hears_a_signal_once():
    async def main():
        heard, loop = [], asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, heard.append, "first")
        loop.add_signal_handler(signal.SIGUSR2, (done := asyncio.Event()).set)
        get_engine().add_observer(Signalling(signal.SIGUSR1))
        torch.ones(2)
        os.kill(os.getpid(), signal.SIGUSR2)
        await done.wait()
        return heard

    with watching("harm"):
        assert asyncio.run(main()) == ["first"]


def test_the_program_sees_its_own_handlers_and_c_code_keeps_its_place(tmp_path):
    first, second = (lambda *_: None), (lambda *_: None)
    signal.signal(signal.SIGUSR1, first)
    signal.signal(signal.SIGUSR2, first)
    setter = sys.modules["_signal"].signal
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file, chain=True)
        with watching("harm"):
            assert signal.getsignal(signal.SIGUSR1) is first
            assert signal.signal(signal.SIGUSR1, second) is first
            signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert "most recent call first" in (tmp_path / "stacks").read_text()
    assert signal.getsignal(signal.SIGUSR1) is second and sys.modules["_signal"].signal is setter


@pytest.mark.parametrize("name", ["tolist", "numpy", "__repr__"])
def test_a_method_that_we_wrap_can_be_pickled(name):
    with watching("harm"):
        data = pickle.dumps(getattr(torch.Tensor, name))
    assert pickle.loads(data) is getattr(torch.Tensor, name)
