"""Attaching to a running program, and leaving it as it was."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.dap import PYTHON, Client, Refused, line_of

PROGRAMS = Path(__file__).parent / "programs"
SERVICE = PROGRAMS / "service.py"
VAE = PROGRAMS / "vae.py"

pytestmark = pytest.mark.stepping


@contextlib.contextmanager
def running(*arguments, **streams):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [PYTHON, *map(str, arguments)], stdin=pipe, stdout=pipe, text=True, env=environment, **streams
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(service, command):
    print(command, file=service.stdin, flush=True)
    return service.stdout.readline().strip()


@pytest.mark.parametrize("kind", ["plain", "guarded"])
@pytest.mark.sampled(1)
def test_attach_stops_with_mapped_paths_and_detach_removes_the_mode(kind):
    mapped = r"C:\my project\service.py"
    mappings = [{"localRoot": r"C:\my project", "remoteRoot": str(PROGRAMS)}]
    origin = line_of(SERVICE, "origin")
    with running(SERVICE, kind) as service:
        address = {"host": "127.0.0.1", "port": int(service.stdout.readline())}
        assert ask(service, "modes") == "0"
        with Client() as client:
            client.attach(
                SERVICE, connect=address, pathMappings=mappings, clientOS="windows", scope={"roots": [r"C:\my project"]}
            )
            client.set_breakpoints({"line": origin, "condition": "nan"}, path=mapped)
            stop = client.wait_for_stop()
            assert (stop.frames[0]["source"]["path"], stop.line, stop.hit["at"]["file"]) == (mapped, origin, mapped)
            client.set_breakpoints(path=mapped)
            stop.resume()
            print("harm", file=service.stdin, flush=True)
            stop = client.wait_for_stop()
            assert {frame["source"]["path"] for frame in stop.frames if "source" in frame} == {mapped}
            assert (stop.frames[2]["line"], stop.hit["origin"]["file"]) == (origin, mapped)
            engines = stop.console("[name for name in sys.modules if name.endswith('dap.engine.core')]")
            assert engines == str(["torch_dap.engine.core" if kind == "guarded" else "_torch_dap.engine.core"])
        service.stdout.readline()
        assert ask(service, "modes") == "0"

        with Client() as client:
            client.attach(SERVICE, connect=address, breakOn="op == 'log'; hits 3", justMyCode=False)
            stop = client.wait_for_stop()
            assert not [frame for frame in stop.step("stepIn").frames if "torch_dap" in frame["source"]["path"]]
            client.request("continue", threadId=stop.thread_id)
            assert ask(service, "modes") == "1"
        assert ask(service, "harm") == "0"


@pytest.mark.long
def test_a_program_can_connect_to_a_listening_adapter(tmp_path):
    program = tmp_path / "connects.py"
    program.write_text(
        "import sys, debugpy, torch\n"
        "debugpy.connect(('127.0.0.1', int(sys.argv[1])))\n"
        "debugpy.wait_for_client()\n"
        "torch.tensor([-1.0]).log().item()\n"
    )
    with Client() as client:
        client.initialize()
        attaching = client.send("attach", listen={"host": "127.0.0.1", "port": 0})
        with running(program, client.wait_for_event("debugpyWaitingForServer")["port"]) as process:
            client.wait_for_event("initialized")
            client.request("configurationDone")
            client.answer_to(attaching)
            assert client.wait_for_stop().hit["origin"]["op"] == "log"
            client.disconnect()
            assert process.wait(60) == 0


def test_run_listen_waits_at_a_hit_and_lands_on_the_live_line():
    with running("-m", "torch_dap", "run", "--listen", "0", VAE, stderr=subprocess.PIPE) as process:
        waiting = next(line for line in process.stderr if "Waiting for an editor" in line)
        with Client() as client:
            client.attach(VAE, connect={"host": "127.0.0.1", "port": int(re.search(r":(\d+)", waiting)[1])})
            stop = client.wait_for_stop()
            assert (stop.reason, stop.is_at("backward"), stop.console("step")) == ("exception", True, "2")
            assert stop.hit["origin"]["line"] == line_of(VAE, "origin")
            assert "Operation" in stop.scopes()
            assert stop.console("torch.is_tensor(__operation__.origin.inputs[0])") == "True"
            assert stop.step("next").reason == "step"


def test_attaching_to_nothing_says_so():
    with Client() as client, pytest.raises(Refused, match='give "connect"'):
        client.begin("attach")
