import functools
import json
import os
import subprocess
import sys

import pytest

from tests.trace.support import ENVIRONMENT, PROGRAMS, TRAIN
from torch_dap.cli.main import main


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """`torch-dap run ARGUMENTS` in a process of its own."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    outputs = [tmp_path_factory.mktemp("output") / name for name in ("stdout", "stderr")]
    pipe = subprocess.PIPE
    command = [sys.executable, PROGRAMS / "launcher.py"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT) as launcher:

        def run(*arguments, **environment):
            words = ["run", *map(str, arguments)]
            request = {"arguments": words, "environment": environment, "outputs": list(map(str, outputs))}
            print(json.dumps(request), file=launcher.stdin, flush=True)
            status = int(launcher.stdout.readline())
            result = subprocess.CompletedProcess(words, status, *(path.read_text() for path in outputs))
            assert "a fault in" not in result.stderr, result.stderr
            return result

        yield run


@pytest.fixture(scope="session")
def recorded(run, tmp_path_factory):
    """The trace of programs/train.py with these words. Shared among tests, so copy it before changing it."""

    @functools.cache
    def recorded(*words, options=()):
        folder = tmp_path_factory.mktemp("trace") / "run"
        result = run("--keep-going", "--record", folder, *options, TRAIN, *words)
        assert "trained" in result.stdout, result.stderr
        return folder

    return recorded


@pytest.fixture
def ask(capsys):
    """`torch-dap trace ARGUMENTS`."""

    def ask(*arguments):
        status = main(["trace", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return ask
