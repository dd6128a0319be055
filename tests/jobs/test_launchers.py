"""`torch-dap run` in front of a launcher, and behind one that only sets variables."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.test_ranks import LOOPBACK, PROGRAM, TORCHRUN
from tests.support.programs import marked, python, run, write
from tests.support.warm import interpreter
from torch_dap import Trace
from torch_dap.engine.base.launchers import rank_and_size

pytestmark = pytest.mark.slow
takes_long = pytest.mark.skipif(not os.environ.get("TORCH_DAP_LAUNCHERS"), reason="a part of tests/long.sh")

BROKEN = """
    weight = torch.zeros(1, requires_grad=True)
    (weight / weight).sum().backward()  # ORIGIN
    """


def launcher(folder, call):
    (folder / "launch.py").write_text(f"import os, subprocess, sys\n{call}\n")
    return "launch.py"


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run([sys.executable, 'program.py'], env={'LANG': 'C.UTF-8'})",
        "os.system(f'{sys.executable} program.py')",
    ],
    ids=["with variables of its own", "through a shell"],
)
@pytest.mark.sampled(1)
def test_a_child_s_hit_sets_the_status_of_a_launcher_that_ignores_it(tmp_path, call):
    path = write(tmp_path, BROKEN)
    result = run(tmp_path, launcher(tmp_path, call))
    assert (result.status, [hit["origin"]["line"] for hit in result.hits]) == (3, marked(path)), result.stderr


def test_a_healthy_child_is_quiet(tmp_path):
    write(tmp_path, "print(torch.ones(2).sum().item())")
    result = run(tmp_path, "sh", "-c", f"{sys.executable} program.py")
    assert (result.status, result.stdout, result.stderr) == (0, "2.0\n", "")


def test_a_run_that_watched_nothing_says_so(tmp_path):
    (tmp_path / "library.py").write_text("import torch\nTABLE = torch.ones(2)")
    result = run(tmp_path, launcher(tmp_path, "import library; subprocess.run([sys.executable, '-I', '-c', ''])"))
    assert result.status == 0 and "nothing was watched" in result.stderr


def test_a_child_keeps_its_own_sitecustomize_and_a_command_its_variables(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('mine')")
    call = "subprocess.run([sys.executable, '-c', ''], env={'PYTHONPATH': 'site'}); subprocess.run(['env'], env={})"
    assert run(tmp_path, launcher(tmp_path, call)).stdout == "mine\n"


def test_a_command_s_status_and_the_signals_sent_to_it_are_handed_on(tmp_path):
    script = "trap 'echo saved; exit 7' USR1; kill -USR1 $PPID; while :; do sleep 0.05; done"
    result = run(tmp_path, "sh", "-c", script)
    assert (result.status, result.stdout) == (7, "saved\n")


@pytest.mark.long
def test_in_front_of_torchrun(tmp_path):
    result = run(tmp_path, "--record", "t", "torchrun", *TORCHRUN[2:], PROGRAM, "ddp", "forward", env=LOOPBACK)
    hit = result.hits[0]
    assert (result.status, hit["rank"], [hit["origin"]["line"]]) == (3, 1, marked(PROGRAM)), result.stderr
    assert f"ranks.py:{marked(PROGRAM)[0]}" in "".join(result.stderr.splitlines()[-2:])
    parts = Trace(tmp_path / "t").info()["processes"]
    assert [(part["name"], part["operations"] > 0) for part in parts] == [("rank0", True), ("rank1", True)]


@takes_long
@pytest.mark.parametrize("command", [["accelerate", "launch"], ["-m", "accelerate.commands.launch"]], ids=" ".join)
def test_in_front_of_accelerate(tmp_path, command):
    path = write(tmp_path, BROKEN)
    result = run(tmp_path, *command, "--cpu", path)
    assert (result.status, [hit["origin"]["line"] for hit in result.hits]) == (3, marked(path)), result.stderr


@takes_long
@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("ddp", 1), ("ddp_spawn", 1), ("ddp", None)])
def test_in_front_of_lightning(tmp_path, strategy, rank):
    body = f"""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 1)
            def training_step(self, batch, index):
                sign = -1 if (index, self.global_rank) == (2, {rank}) else 1
                return self.layer((batch * sign).sqrt()).mean()  # ORIGIN
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        if __name__ == "__main__":
            trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=1)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 4)))
        """
    path = write(tmp_path, body)
    result = run(tmp_path, path, env=LOOPBACK, cold=True)
    # The other rank may get as far as saying that it has received the NaN.
    found = [(hit["rank"], hit["origin"]["line"]) for hit in result.hits if hit["origin"]]
    assert (result.status, found) == ((0, []) if rank is None else (3, [(rank, *marked(path))])), result.stderr


def test_two_of_slurm_s_tasks_share_one_trace(tmp_path):
    body = """
        import os, time
        open("started" + os.environ["SLURM_PROCID"], "w").close()
        while not (os.path.exists("started0") and os.path.exists("started1")):
            time.sleep(0.02)
        torch.tensor(-float(os.environ["SLURM_PROCID"])).sqrt().item()
        """
    path = write(tmp_path, body)

    def task(rank):
        variables = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
        return python("-m", "torch_dap", "run", "--record", "t", path, cwd=tmp_path, env=variables)

    interpreter()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(task, (0, 1))
    assert (first.status, second.status) == (0, 3), first.stderr + second.stderr
    assert "rank 1" in second.stderr.splitlines()[0] and "and rank == 1" in second.stderr
    assert Trace(tmp_path / "t").ranks == [0, 1]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, None)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "9", "WORLD_SIZE": "16"}, (9, 16)),
        ({"SLURM_PROCID": "0", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, 4)),
        ({"SLURM_PROCID": "0", "LOCAL_RANK": "3", "WORLD_SIZE": "4"}, (3, 4)),
        ({"SLURM_PROCID": "11", "SLURM_STEP_NUM_TASKS": "16", "LOCAL_RANK": "3"}, (11, 16)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "RANK": "-1"}, (2, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert rank_and_size() == expected
