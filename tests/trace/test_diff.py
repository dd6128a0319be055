import pytest

from tests.support.dap import line_of
from tests.trace.support import TRAIN, json_lines
from torch_dap import Trace


def test_a_rerun_agrees_to_the_bit(recorded, ask):
    result = ask("diff", recorded(), recorded("again"), "--rtol", 0, "--atol", 0)
    assert (result.returncode, result.stdout, result.stderr) == (0, "No difference.\n", "")


def test_a_planted_divergence_is_found_with_its_line_and_address(recorded, ask, tmp_path):
    result = ask("diff", recorded(), recorded("drifts"), "--json", tmp_path / "hits")
    (hit,) = json_lines((tmp_path / "hits").read_text())
    (planted,) = Trace(recorded()).operations("forward/mul", stack="@drift", step=2)
    assert (result.returncode, hit["step"]) == (3, 2)
    assert hit["origin"] == {
        "file": str(TRAIN),
        "line": line_of(TRAIN, "drift"),
        "op": "mul",
        "phase": "forward",
        "module": "",
        "address": planted.address,
    }
    assert f"train.py:{line_of(TRAIN, 'drift')}" in result.stdout
    assert "inputs agree" in result.stdout


def test_a_difference_within_the_tolerance_passes(recorded):
    assert Trace(recorded()).diff(recorded("drifts"), rtol=0.05, atol=1e-3) == []


def test_reordered_values_are_a_difference(recorded):
    (hit,) = Trace(recorded()).diff(recorded("reorders"))
    assert (hit["step"], hit["origin"]["line"]) == (1, line_of(TRAIN, "reorder"))
    assert "another order" in hit["message"]


@pytest.mark.parametrize("extra", ["logs", "evaluates"])
def test_operations_that_only_one_side_has_are_passed(recorded, extra):
    agreeing = Trace(recorded()).diff(recorded(extra))
    assert agreeing == []
    assert "only B has" in agreeing.notes[0]
    for first, second in ((recorded(extra), recorded("drifts")), (recorded("drifts"), recorded(extra))):
        (hit,) = Trace(first).diff(second)
        assert (hit["step"], hit["origin"]["line"]) == (2, line_of(TRAIN, "drift"))


def test_an_extra_operation_that_changes_the_data_is_the_difference(recorded):
    for first, second, side in ((recorded(), recorded("rescales"), "B"), (recorded("rescales"), recorded(), "A")):
        (hit,) = Trace(first).diff(second)
        assert (hit["step"], hit["origin"]["line"], hit["side"]) == (1, line_of(TRAIN, "rescale"), side)


def test_an_edited_copy_of_the_script_is_paired_line_by_line(run, recorded, tmp_path):
    edited = tmp_path / "edited.py"
    text = TRAIN.read_text().replace("softmax(-1)", "softmax(0)").replace("loss = model", "loss =  model")
    edited.write_text("# Moved down.\n" + text)
    run("--record", tmp_path / "t", edited, "logs")
    (hit,) = Trace(recorded()).diff(tmp_path / "t")
    assert (hit["origin"]["op"], hit["origin"]["module"], hit["step"]) == ("softmax", "blocks.0.attn", 0)
    assert hit["other"]["origin"]["line"] == hit["origin"]["line"] + 1


def test_steps_that_only_one_side_has_are_noted(recorded):
    findings = Trace(recorded()).diff(recorded(options=("--record-every", "2")))
    assert (findings, findings.notes) == ([], ["only one side has steps 1, 3"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "another trace, or two ranks"),
        (("--ranks", 0, 1), "rank 1 was not recorded"),
        (("--ranks", 0, 0, "--rtol", "nan"), "tolerance"),
        (("--ranks", 0, 0, "--path", "nothing"), "nothing to compare"),
    ],
)
def test_a_diff_that_cannot_be_made_says_why(recorded, ask, arguments, cause):
    result = ask("diff", recorded(), *arguments)
    assert result.returncode == 2
    assert cause in result.stderr
