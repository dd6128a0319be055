"""The recorder's short ways must leave no mark on a trace, or on the program."""

import contextlib
import gc
import sqlite3
import subprocess
import sys
import weakref

import pytest
import torch

import torch_dap
from tests.support.programs import write
from tests.trace.oracle import assert_describes
from tests.trace.support import ENVIRONMENT, PROGRAMS, TRAIN
from torch_dap import Trace

HABITS = PROGRAMS / "habits.py"
# A condition on values sends each operation the long way, through the whole engine and the scribe.
LONG_WAY = ("--record-values", "numel < 0")
TIMELESS = {
    "events": "id, step, number, site, amount, inputs",
    **dict.fromkeys(("tensors", "sites", "frames", "layouts", "steps"), "*"),
}


def tables_of(folder):
    with contextlib.closing(sqlite3.connect(folder / "rank0.sqlite")) as index:
        return {
            table: index.execute(f"SELECT {columns} FROM {table}").fetchall() for table, columns in TIMELESS.items()
        }


@pytest.mark.parametrize(
    "words",
    [[HABITS], [TRAIN, "logs", "evaluates"], [TRAIN, "overflows"]],
    ids=["habits", "healthy", "overflows"],
)
@pytest.mark.parametrize("options", [(), ("--record-every", 2)], ids=["all steps", "some steps"])
def test_the_short_way_writes_the_rows_of_the_long_way(run, tmp_path, words, options):
    taken = {}
    for name, way in (("short", ()), ("long", LONG_WAY)):
        result = run("--keep-going", "--record", tmp_path / name, *options, *way, PROGRAMS / "counted.py", *words)
        assert "trained" in result.stdout, result.stderr
        taken[name] = int(result.stdout.split()[-1])
    assert taken["long"] == 0
    assert taken["short"] > Trace(tmp_path / "short").info()["operations"] / 10
    short, long = tables_of(tmp_path / "short"), tables_of(tmp_path / "long")
    for table in TIMELESS:
        assert short[table] == long[table], table


def test_statistics_that_were_derived_describe_the_values(run, tmp_path):
    run("--record", tmp_path / "t", "--record-values", "step == 2 and dtype == 'f32'", HABITS)
    kept = [(event, tensor) for event, tensor in Trace(tmp_path / "t").tensors() if tensor.kept and tensor.measured]
    assert {"select_backward", "slice_backward", "mul", "div", "t", "clone"} <= {event.op for event, _ in kept}
    for event, tensor in kept:
        if (values := tensor.load()).shape == tensor.shape:  # Of a sparse tensor, only the stored values are kept.
            assert_describes(tensor, values, may_lack_fingerprint=event.op == "t")


def test_the_program_gives_the_result_of_a_plain_run(run, tmp_path):
    plain = subprocess.run([sys.executable, HABITS], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    recorded = run("--record", tmp_path / "t", HABITS)
    assert (recorded.stdout, recorded.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("ending", ["return", "raise"])
def test_what_an_optimizer_or_backward_made_is_freed_on_time(run, tmp_path, ending):
    program = write(
        tmp_path,
        f"""
        import contextlib, gc, weakref
        gc.disable()
        def work(x):
            scratch = (x + 1).exp()
            made.append(weakref.ref(scratch.untyped_storage()))
            {ending} KeyError()
        class Optimizer(torch.optim.SGD):
            def step(self):
                work(weight.detach())
        weight, made = torch.ones(3, requires_grad=True), []
        weight.register_hook(lambda gradient: work(gradient) and None)
        optimizer = Optimizer([weight])
        for action in [optimizer.step, lambda: weight.sum().backward()] * 2:
            with contextlib.suppress(KeyError):
                action()
            print(made[-1]())
        """,
    )
    assert run("--record", tmp_path / "t", program).stdout == "None\n" * 4


def test_an_operation_that_fails_in_a_step_leaves_no_gradient_alive(run, tmp_path):
    """As when a program catches an out-of-memory error, and frees what it can."""
    program = write(
        tmp_path,
        """
        import contextlib, gc, weakref
        gc.disable()
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.Adam([weight])
        weight.sum().backward()
        optimizer.step()
        gradient = weakref.ref(weight.grad.untyped_storage())
        optimizer.state[weight]["exp_avg_sq"] = torch.ones(2)
        with contextlib.suppress(RuntimeError):
            optimizer.step()
        weight.grad = None
        print(gradient())
        """,
    )
    assert run("--record", tmp_path / "t", program).stdout == "None\n"


def test_a_guard_that_breaks_in_a_step_leaves_no_gradient_alive(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    weight.sum().backward()
    gradient = weakref.ref(weight.grad.untyped_storage())
    with pytest.raises(torch_dap.TensorBreak), torch_dap.guard("op == 'sqrt'", record=tmp_path):
        torch.optim.Adam([weight]).step()
    weight.grad = None
    gc.collect()
    assert gradient() is None
