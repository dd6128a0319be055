import pickle
import sys
import threading

import pytest
import torch
from torch.optim import optimizer as optimizers

from tests.support.programs import python
from torch_dap import TensorBreak, guard
from torch_dap.conditions import ConditionError


def make_nan():
    return torch.tensor([1.0, -1.0, -2.0]).log()


def torch_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_tls_local_include_set(),
        dict(vars(torch.Tensor)),
        dict(vars(torch.amp.GradScaler)),
        dict(vars(torch.inference_mode)),
        torch.autograd._engine_run_backward,
        list(optimizers._global_optimizer_pre_hooks) + list(optimizers._global_optimizer_post_hooks),
        getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None),
        threading.getprofile(),
        list(sys.meta_path),
    )


def test_the_exception_carries_the_hit():
    with pytest.raises(TensorBreak, match="log of a negative number") as raised, guard("new_nan"):
        make_nan()
    hit = raised.value.hit
    assert (hit.condition, hit.step, hit.rank, hit.nan_count, hit.first_indices) == ("new_nan", 0, 0, 2, ((1,), (2,)))
    assert (hit.origin.op, hit.origin.file, hit.at.line) == ("log", __file__, make_nan.__code__.co_firstlineno + 1)
    assert pickle.loads(pickle.dumps(raised.value)).hit.to_json() == hit.to_json()


@pytest.mark.parametrize("ending", [None, TensorBreak, KeyError])
def test_torch_is_left_as_it_was_found(ending):
    before = torch_state()
    with pytest.raises(ending or ZeroDivisionError), guard("harm"), guard("grad_norm > 1", "change > 1"):
        assert torch_state() != before
        if ending is TensorBreak:
            make_nan().tolist()
        raise (ending or ZeroDivisionError)()
    assert torch_state() == before
    make_nan().tolist()


def test_guards_nest_and_the_outer_one_outlasts_the_inner():
    with guard("new_inf"):
        with pytest.raises(TensorBreak, match="NaN"), guard("new_nan"):
            make_nan()
        make_nan()
        with pytest.raises(TensorBreak, match="Inf"):
            torch.ones(1) / 0


def test_a_decorated_function_is_guarded_on_every_call():
    guarded = guard("new_nan")(make_nan)
    for _ in range(2):
        with pytest.raises(TensorBreak):
            guarded()
    assert guarded.__name__ == "make_nan"


def test_a_decorated_step_keeps_counting_from_call_to_call():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)

    @guard("new_nan", steps="2:")
    def train():
        make_nan()
        optimizer.step()

    train()
    train()
    with pytest.raises(TensorBreak, match="step 2"):
        train()


def test_a_guard_in_the_body_of_a_loop_keeps_counting():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    with pytest.raises(TensorBreak, match="step 2"):
        for _ in range(3):
            with guard("new_nan", steps="2:"):
                make_nan()
                optimizer.step()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_does_not_disguise_the_exception():
    scripted = torch.jit.script(make_nan)
    with pytest.raises(TensorBreak, match="log of a negative"), guard("new_nan"):
        scripted()


def test_a_condition_may_be_a_function_of_a_tensor():
    with guard(lambda t: t.max() > 10):
        torch.ones(2) * 5
        with pytest.raises(TensorBreak):
            torch.ones(2) * 50


@pytest.mark.parametrize("options", [{"frames": lambda frame: frame.function == "make_nan"}, {"exclude_ops": "sqrt"}])
def test_the_scope_narrows_it(options):
    with guard("new_nan", **options):
        torch.tensor(-1.0).sqrt()
        with pytest.raises(TensorBreak):
            make_nan()


def test_a_failed_assertion_on_a_nan_is_explained():
    with pytest.raises(TensorBreak, match="log of a negative") as raised, guard():
        if make_nan().isnan().any():
            raise AssertionError
    assert isinstance(raised.value.__cause__, AssertionError)


def test_a_thread_that_was_already_running_is_left_alone():
    go, results = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait() and results.append(make_nan()))
    thread.start()
    with guard("new_nan"):
        go.set()
        thread.join()
    assert len(results) == 1


def test_mistakes_are_refused_at_once():
    with pytest.raises(ConditionError, match="absmax"):
        guard("absmx > 1")
    with pytest.raises(TypeError, match="text or a function"):
        guard(3)
    with pytest.raises(TypeError, match="put it on a method"):
        guard()(torch.nn.Linear)
    for arguments in ((), (torch.ones(1),), (make_nan, 2)):
        with pytest.raises(TypeError, match="parentheses"):
            guard(make_nan)(*arguments)


def test_the_pytest_option_guards_each_test_and_is_free_without(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_nothing_is_loaded(): assert not {'torch', 'torch_dap.engine'} & set(sys.modules)\n"
        "def test_nan(): import torch; torch.tensor(-1.0).log()\n"
        "def test_finite(): import torch; torch.tensor(1.0).log()\n"
        "def test_swallowed():\n"
        "    try: test_nan()\n"
        "    except Exception: pass\n"
        "def test_in_a_thread(): import threading; t = threading.Thread(target=test_nan); t.start(); t.join()\n"
    )
    plain = python("-m", "pytest", "-q", "-k", "loaded", cwd=tmp_path)
    guarded = python("-m", "pytest", "-q", "-k", "not loaded", "--torch-dap", "new_nan", cwd=tmp_path)
    assert "1 passed" in plain.stdout
    assert "3 failed, 1 passed" in guarded.stdout and "log of a negative number" in guarded.stdout
    assert "delivery.py" not in guarded.stdout.partition("warnings summary")[0]
