"""Who is said to hold the memory that has run out."""

import gc

import pytest
import torch

from tests.errors.mistakes import LATE, program
from tests.support.device import on_devices, run_on
from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.core import get_engine

RUNS_OUT = "torch.empty(1 << 60, dtype=torch.uint8)"


def help_for(path, check):
    gc.collect()
    with watching("harm", check=check):
        with pytest.raises(RuntimeError) as raised:
            execute(path)
        return str(get_engine().explain_exception(raised.value))


def test_modules_weights_and_variables_are_named_late_in_a_run(tmp_path, request):
    gc.freeze()  # The help counts every tensor in the process, so those of earlier tests are hidden.
    request.addfinalizer(gc.unfreeze)
    setup = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.wide = nn.Linear(1024, 1024, bias=False)
            def forward(self, x):
                if wrong:
                    table = torch.zeros(6 << 18)
                    {RUNS_OUT}
                return self.wide(x)
        model = Net()
        """
    text = program(setup=setup, body="loss = model(torch.zeros(1024)).sum()")
    said = help_for(write(tmp_path, f"BAD_STEP = {LATE}\n{text}"), "auto")
    rows = [" ".join(line.split()[2:]) for line in said.splitlines()]
    assert "the variable table (1 tensor)" in rows and "wide" in rows[rows.index("") + 1 :], said
    assert {"weights", "gradients"} <= {row.partition(" ")[0] for row in rows}


def test_what_only_the_allocator_knows_gets_its_recorded_line(tmp_path, monkeypatch):
    path = write(tmp_path, f"workspace = None  # ALLOCATED\n{RUNS_OUT}")
    frames = [{"filename": "??", "line": 0}, {"filename": str(path), "line": marked(path, "ALLOCATED")[0]}]
    blocks = [{"state": "active_allocated", "size": 8 << 30, "frames": frames}, {"state": "inactive", "size": 1 << 30}]
    snapshot = [{"device": 0, "address": 4096, "blocks": blocks}]
    monkeypatch.setattr(torch.cpu, "memory_snapshot", lambda: snapshot, raising=False)
    _present = torch.ones(1)
    said = help_for(path, "op")
    assert "1 GiB more in free pieces" in said and "8 GiB" in said and "workspace = None" in said


@on_devices("cuda")
def test_a_real_allocator_is_consulted(tmp_path, device):
    path = write(tmp_path, "kept = torch.ones(1 << 24)  # CAUSE\ntorch.empty(1 << 40, dtype=torch.uint8)")
    said = run_on(device, tmp_path, path, default=True).stderr
    assert f"64 MiB  program.py:{marked(path, 'CAUSE')[0]}" in said
