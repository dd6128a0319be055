"""`--record-failure`: nothing until a hit, and then the failed step with the state to reproduce it."""

import pytest
import torch

from tests.support.programs import execute, marked, run, write
from torch_dap import Trace

MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.drop = nn.Linear(4, 3), nn.Dropout(0.1)
        def forward(self, x):
            return self.drop(self.head(x.log()))  # IN_CALL
    """
TRAIN = """
    import sys
    when, where = int(sys.argv[1]), sys.argv[2]
    model, staging = Net(), torch.empty(5, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(35):
        for part in range(3):
            is_bad = (step, part) == (when, 1)
            staging.uniform_(1, 2)
            staging[2] *= -1 if is_bad and where == "IN_CALL" else 1
            weight = torch.tensor(0.0 if is_bad and where == "BETWEEN" else 1.0)
            loss = F.cross_entropy(model(staging), torch.tensor([0, 1, 2, 0, 1]))
            (loss * weight / weight).backward()  # BETWEEN
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(model.head.weight.tolist())
    """


@pytest.fixture
def program(tmp_path):
    return write(tmp_path, MODEL + TRAIN)


@pytest.mark.parametrize(
    ("check", "step", "where"),
    [("auto", 33, "IN_CALL"), ("auto", 33, "BETWEEN"), ("auto", 2, "IN_CALL"), ("op", 2, "IN_CALL")],
)
def test_the_failed_step_is_a_trace_with_its_origin(tmp_path, program, check, step, where):
    result = run(tmp_path, f"--check={check}", "--record-failure=failure", program, step, where)
    assert result.status == 3 and "is recorded in" in result.stderr and "lacks" not in result.stderr
    trace = Trace((tmp_path / "failure").rename(tmp_path / "moved"))
    (harm,), (birth,) = trace.check("harm"), trace.check("new_nan and phase == 'forward'")
    assert [harm["origin"]["line"]] == [birth["origin"]["line"]] == marked(program, where)
    assert (harm["step"], harm["origin"]["address"]) == (step, birth["origin"]["address"])
    assert trace.check("phase == 'backward'")
    assert birth["origin"]["address"] in trace.graph(harm=True)
    assert "zeros" not in {each.op for each in trace.operations()}


def test_the_state_has_this_ranks_share_of_a_sharded_optimizer(tmp_path):
    sharded = """from torch.distributed.optim import ZeroRedundancyOptimizer
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)"""
    program = write(tmp_path, MODEL + TRAIN.replace("optimizer = torch.optim.Adam(model.parameters())", sharded))
    run(tmp_path, "--record-failure=failure", program, 2, "IN_CALL")
    assert torch.load(tmp_path / "failure/state.rank0.pt")["optimizers"]["Adam"]["state"][0]["step"] == 2


def test_the_state_reproduces_the_failure(tmp_path, program):
    run(tmp_path, "--record-failure=failure", program, 33, "IN_CALL")
    state = torch.load(tmp_path / "failure/state.rank0.pt")
    assert state.keys() == {"models", "optimizers", "inputs", "random"}
    model = execute(write(tmp_path, MODEL, "model.py"))["Net"]()
    model.load_state_dict(state["models"]["Net"])
    assert all(each.isfinite().all() for each in model.parameters())
    assert state["optimizers"]["Adam"]["state"][0]["step"] == 33
    calls = [each for each in state["inputs"] if each["name"] == "Net"]
    assert [model(*each["args"]).isnan().any().item() for each in calls] == [False, True, False]
    assert [0, 1, 2, 0, 1] in [arg.tolist() for each in state["inputs"] for arg in each["args"] if torch.is_tensor(arg)]
    torch.set_rng_state(state["random"]["cpu"])


def test_a_healthy_job_is_unchanged_and_leaves_nothing(tmp_path, program):
    result = run(tmp_path, "--record-failure=failure", program, -1, "nowhere")
    assert (result.status, result.stderr, (tmp_path / "failure").exists()) == (0, "", False)
    assert result.stdout == run(tmp_path, "--check=step", program, -1, "nowhere").stdout


def test_an_earlier_failure_is_kept_unless_asked(tmp_path, program):
    for folder in ("failure", "file"):
        (tmp_path / "failure").mkdir(exist_ok=True)
        (tmp_path / "failure/state.rank0.pt").write_text("earlier")
        (tmp_path / "file").touch()
        result = run(tmp_path, f"--record-failure={folder}", program, 0, "IN_CALL")
        assert (result.status, result.hits) == (2, []) and folder in result.stderr
    assert run(tmp_path, "--record-failure=failure", "--record-overwrite", program, 0, "IN_CALL").status == 3
    assert torch.load(tmp_path / "failure/state.rank0.pt")["models"]
