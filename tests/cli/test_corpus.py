from pathlib import Path

import pytest

from tests.support.programs import marked, python, run
from torch_dap import Trace

CORPUS = Path(__file__).parents[1] / "corpus"
QUICK = {"overflow_exp_vae_logvar", "causal_mask_three_ways"}
#: Where the line alone would leave the user puzzled.
SAYS = {
    "scaler_skips_every_step": ["log1p(-1)", "skip 10 steps in a row"],
    "rl_observation_through_queue": [
        "made Normal refuse its loc",
        "Sequential as input: 1 of 2 elements, first at [0]",
    ],
    "label_smoothing_over_banned_tokens": ["let in by  mean at", "smooth = -log_p.mean()"],
    "em_empty_component_cholesky": ["made cholesky raise"],
    "batchnorm_poisoned_by_skipped_batch": ["the buffer norm.running_mean of BatchNorm1d"],
    "sampling_two_masks_leave_no_token": ["this mask and 3 more", "scores.index_fill"],
    "kv_cache_unwritten_slots": ["never written", "Usual fix: Allocate it with torch.zeros"],
}


def programs(kind):
    paths = sorted((CORPUS / kind).glob("*.py"))
    assert paths
    return [pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else pytest.mark.slow) for path in paths]


@pytest.mark.parametrize("program", programs("faults"))
@pytest.mark.sampled(9)
def test_a_fault_is_blamed_on_its_origin(program, tmp_path):
    result = run(tmp_path, program)
    assert result.status == 3, result.stderr
    (hit,) = result.hits
    assert hit["origin"]["file"] == str(program) and hit["origin"]["line"] in marked(program)
    assert hit["message"] in result.stderr and "Traceback" not in result.stderr
    assert [words for words in SAYS.get(program.stem, ()) if words not in hit["message"]] == []


@pytest.mark.parametrize("program", programs("healthy"))
@pytest.mark.sampled(6)
def test_a_healthy_program_is_quiet_and_unchanged(program, tmp_path):
    result = run(tmp_path, program)
    assert (result.status, result.hits) == (0, []), result.stderr
    assert result.stdout == python(program).stdout != ""


@pytest.mark.parametrize("program", programs("warned"))
@pytest.mark.sampled(2)
def test_a_program_that_survives_is_warned_and_runs_to_its_end(program, tmp_path):
    result = run(tmp_path, program)
    assert (result.status, result.hits) == (0, []), result.stderr
    assert any(warning["origin"]["line"] in marked(program) for warning in result.warnings), result.stderr
    assert result.stdout == python(program).stdout


@pytest.mark.parametrize("program", programs("late"))
@pytest.mark.sampled(1)
def test_a_late_fault_is_found_by_rewinding_and_leaves_its_step(program, tmp_path):
    result = run(tmp_path, "--record-failure=failure", program)
    hit = result.hits[0]
    assert (result.status, hit["rewound"]) == (3, True), result.stderr
    assert hit["origin"]["line"] in marked(program) and "It lacks" not in result.stderr
    births = Trace(tmp_path / "failure").check("new_nan or new_inf")
    assert hit["origin"]["line"] in [each["origin"]["line"] for each in births]
