import math
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from tests.tensors import awkward
from torch_dap import compare
from torch_dap.cli.main import main


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


@pytest.fixture
def state():
    return make_model().state_dict()


def write(path, state):
    if path.suffix == ".safetensors":
        save_file(state, path)
    elif path.suffix == ".npz":
        np.savez(path, **{key: tensor.numpy() for key, tensor in state.items()})
    else:
        torch.save(state, path, _use_new_zipfile_serialization=path.suffix != ".legacy")
    return path


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npz", ".legacy"])
def test_a_module_matches_its_checkpoint_in_any_format_and_under_any_name(tmp_path, state, suffix):
    path = write(tmp_path / f"model{suffix}", state)
    for file in (path, str(path), tmp_path / "weights.bin", tmp_path / "weights.safetensors"):
        path = path.rename(file)
        assert str(compare(make_model(), file)) == "Same: 9 tensors match"


def test_the_report_gives_keys_then_forms_then_values_worst_first():
    a = {"small": torch.zeros(3), "large": torch.zeros(2, 3), "shape": torch.zeros(2), "dtype": torch.ones(1)}
    b = {**a, "small": torch.tensor([0, 0.5, 0.25]), "shape": torch.zeros(3), "dtype": torch.ones(1).half()}
    b["large"] = torch.tensor([[0, 1, 0], [0, 0, -7.0]])
    a["gone"], b["new"] = torch.ones(1), torch.ones(1)
    a["spoiled"], b["spoiled"] = torch.tensor([1e9, 1.0]), torch.tensor([0, math.nan])
    result = compare(a, b)
    assert not result
    assert (result.differences[1].key, result.differences[1].max_error, result.differences[1].index) == (
        "large",
        7,
        (1, 2),
    )
    assert str(result).splitlines() == [
        "Different: 7 of 7 tensors",
        "Missing from B (1):",
        "  gone",
        "Missing from A (1):",
        "  new",
        "Shapes and dtypes (2):",
        "  shape: f32[2] vs f32[3]",
        "  dtype: f32[1] vs f16[1]",
        "Values, worst first (3):",
        "  spoiled: largest error Inf at [1] (1 vs NaN); 2 of 2 elements differ",
        "  large: largest error 7 at [1, 2] (0 vs -7); 2 of 6 elements differ",
        "  small: largest error 0.5 at [1] (0 vs 0.5); 2 of 3 elements differ",
    ]


elements = st.sampled_from([0.0, 1.0, 1.001, -1.0, 1e-9, 100.0, 100.5, math.inf, -math.inf, math.nan])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.tuples(elements, elements), max_size=6), st.sampled_from([0, 1e-2]), st.sampled_from([0, 1e-3, 2]))
def test_tolerances_mean_what_they_mean_in_numpy(pairs, rtol, atol):
    a, b = np.array(pairs).reshape(-1, 2).T
    apart = ~np.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    result = compare(a, b, rtol=rtol, atol=atol)
    assert [found.count for found in result.differences] == ([apart.sum()] if apart.any() else [])
    assert all(apart[found.index] for found in result.differences)


def test_the_worst_index_is_right_in_a_large_transposed_tensor():
    a = torch.zeros(900, 700).t()
    b = a.contiguous()
    b[5, 5], b[650, 3] = 1, 2
    (found,) = compare(a, b).differences
    assert (found.index, found.count, found.a, found.b) == ((650, 3), 2, 0, 2)


def test_integers_must_be_equal_unless_a_tolerance_is_given():
    a, b = torch.tensor([2**60]), torch.tensor([2**60 + 1])
    assert not compare(a, b)
    assert compare(a, b, atol=1)


def test_sparse_tensors_are_compared_without_being_made_dense():
    a = torch.sparse_coo_tensor([[3, 10**11]], [1.0, 2.0], (10**12,), check_invariants=True)
    b = torch.sparse_coo_tensor([[3, 7]], [1.0, 0.5], (10**12,), check_invariants=True)
    (found,) = compare(a, b).differences
    assert (found.index, found.count, found.max_error) == ((10**11,), 2, 2)


@pytest.mark.parametrize("name", awkward.SUMMARIES)
def test_every_kind_of_tensor_matches_its_twin_unless_it_has_no_values(name):
    assert compare(awkward.make(name), awkward.make(name)).same == ("no values" not in awkward.SUMMARIES[name])


def test_a_nan_on_both_sides_matches_and_is_pointed_out():
    result = compare({"w": torch.tensor(math.nan)}, {"w": torch.tensor(math.nan)})
    assert result.same
    assert result.notes == ("w holds NaN on both sides, in the same places",)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_named_and_the_values_are_still_compared(state, prefix):
    wrapped = {prefix + key: tensor.clone() for key, tensor in state.items()}
    result = compare(state, wrapped)
    assert result.same
    assert result.notes == (f"Keys differ only by the prefix '{prefix}' in B; they were matched without it",)
    wrapped[f"{prefix}0.bias"] += 1
    assert [found.key for found in compare(state, wrapped).differences] == ["0.bias"]


def test_no_tensor_is_lost_when_names_collide():
    a = {"w": torch.ones(1), "module.w": torch.zeros(1), "module.v": torch.ones(1)}
    assert not compare(a, {"w": torch.ones(1), "v": torch.ones(1)})
    assert not compare({1: torch.ones(1), "1": torch.ones(1)}, {1: torch.zeros(1), "1": torch.ones(1)})


def trained_checkpoint(key, epoch):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter] = {"a": torch.ones(1), "b": torch.ones(1)}
    return {"epoch": epoch, "optimizer": optimizer.state_dict(), key: model.state_dict()}


def test_a_state_dict_is_found_inside_a_checkpoint(state):
    result = compare(trained_checkpoint("anything", 3), state)
    assert (result.same, result.compared) == (True, 9)
    assert result.notes == ("The state dict of A is under ['anything']; left out: optimizer",)
    assert compare(trained_checkpoint("model", 3), trained_checkpoint("state_dict", 3)).compared == 9


def test_checkpoints_of_one_layout_are_compared_whole():
    a, b = trained_checkpoint("model", 3), trained_checkpoint("model", 4)
    b["optimizer"]["state"][2]["a"] += 1
    result = compare(a, b)
    assert [found.key for found in result.differences] == ["optimizer.state.2.a"]
    assert result.notes == ("Not a tensor, so not counted: epoch is 3 in A, 4 in B",)


def test_a_part_that_one_side_lacks_is_missing(state):
    assert len(compare({"encoder": state, "decoder": state}, {"encoder": state}).only_in_a) == 9


def test_a_key_cannot_steer_the_terminal():
    assert "\x1b" not in str(compare({"\x1b[2J": torch.ones(1)}, {"w": torch.ones(1)}))


def test_the_command_exits_with_0_for_the_same_and_3_for_a_difference(tmp_path, state, capsys):
    a = str(write(tmp_path / "a.pt", state))
    state["2.bias"] += 1e-3
    b = str(write(tmp_path / "b.safetensors", state))
    assert main(["compare", a, b]) == 3
    assert "2.bias: largest error 0.001 at [" in capsys.readouterr().out
    assert main(["compare", a, b, "--atol", "0.01"]) == 0
    assert main(["compare", a, b, "--rtol=-1"]) == 2
    assert "rtol must be zero or more" in capsys.readouterr().err


def test_a_long_report_says_what_it_left_out(tmp_path, capsys):
    files = [str(write(tmp_path / f"{n}.pt", {f"w{i}": torch.tensor(n) for i in range(25)})) for n in (1, 2)]
    main(["compare", *files])
    assert capsys.readouterr().out.endswith("  and 5 more\n")
    main(["compare", *files, "--all"])
    assert capsys.readouterr().out.count("largest error") == 25


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def refusal(path, capsys):
    assert main(["compare", str(path), str(path)]) == 2
    message = capsys.readouterr().err
    assert str(path) in message
    assert len(message.splitlines()) == 1
    return message


def test_a_newer_pickle_protocol_is_named_as_the_cause(tmp_path, state, capsys):
    torch.save(state, tmp_path / "new.pt", pickle_protocol=4)
    assert "pickle_protocol" in refusal(tmp_path / "new.pt", capsys)


@pytest.mark.parametrize("form", ["torch", "legacy", "pickle", "npz"])
def test_a_file_that_needs_unpickling_is_refused_and_never_run(tmp_path, capsys, monkeypatch, form):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path, content = tmp_path / "file", {"w": torch.ones(1), "trap": Trap(tmp_path / "sprung")}
    with path.open("wb") as stream:
        if form == "pickle":
            pickle.dump(content, stream)
        elif form == "npz":
            np.savez(stream, trap=np.array([content["trap"]]))
        else:
            torch.save(content, stream, _use_new_zipfile_serialization=form == "torch")
    assert "unpickling" in refusal(path, capsys).lower()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npz", ".legacy"])
@pytest.mark.parametrize("fraction", [0.03, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_named_as_such(tmp_path, state, capsys, suffix, fraction):
    path = write(tmp_path / f"model{suffix}", state)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    assert "cut short" in refusal(path, capsys)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.write_text(""), "is empty"),
        (lambda path: path.write_text("epoch,loss\n"), "not in a checkpoint format"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: zipfile.ZipFile(path, "w").writestr("a.txt", "a"), "is a zip archive, but not"),
        (lambda path: torch.save({"epoch": 3}, path), "holds no tensors"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "it holds torch.nn.modules.linear.Linear"),
        (lambda path: torch.jit.script(nn.Linear(1, 1)).save(str(path)), "TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_anything_else_gets_its_cause(tmp_path, capsys, make, cause):
    make(tmp_path / "model.pt")
    assert cause in refusal(tmp_path / "model.pt", capsys)
