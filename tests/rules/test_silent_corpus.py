"""Each program of `corpus/silent`, and each of its faults once it is mended."""

from pathlib import Path

import pytest

from tests.support.programs import execute, marked, run, watching

CORPUS = Path(__file__).parents[1] / "corpus" / "silent"
MENDS = {
    "batches_repeated__generator_copied_to_workers": ("self.rng.st", "np.random.default_rng(index).st"),
    "batches_repeated__stream_not_sharded": ("range(len(X))", "range(torch.utils.data.get_worker_info().id, 400, 2)"),
    "clipping_misplaced__after_step": ("    optimizer.step()", "    clip_grad_value_(weights, 0.2); optimizer.step()"),
    "clipping_misplaced__in_training_step": ("max_epochs=1,", "max_epochs=1, gradient_clip_val=1.0,"),
    "double_activation__probabilities_into_nll": ("nn.Softmax", "nn.LogSoftmax"),
    "double_activation__softmax_into_cross_entropy": (".softmax(dim=1)", ""),
    "gradients_discarded__every_microbatch": (
        *("self.optimizer.zero_grad()", "pass"),
        *("self.optimizer.step()", "self.optimizer.step(); self.optimizer.zero_grad()"),
    ),
    "gradients_discarded__zeroed_before_step": (
        *("optimizer.zero_grad(set_to_none=False)", "pass"),
        *("optimizer.step()", "optimizer.step(); optimizer.zero_grad(set_to_none=False)"),
    ),
    "gradients_not_zeroed__autocast_branch": ("loss.backward()  #", "optimizer.zero_grad(); loss.backward()  #"),
    "gradients_not_zeroed__once_per_epoch": ("loss.backward()", "net.zero_grad(); loss.backward()"),
    "graph_cut__argmax_gate": ("F.one_hot(self.gate(x).argmax(1), 2).float()", "self.gate(x).softmax(1)"),
    "graph_cut__through_numpy": ("unit_length(self.encoder(x))", "F.normalize(self.encoder(x))"),
    "learning_rate_stuck__schedule_ends_early": ("num_training_steps=EPOCHS", "num_training_steps=EPOCHS * 10"),
    "learning_rate_stuck__warmup_never_stepped": ("optimizer.zero_grad()", "optimizer.zero_grad(); schedule.step()"),
    "loss_broadcast__advantage": ("reward - value", "reward - value.squeeze(1)"),
    "loss_broadcast__sample_weights": ("each * trusted", "each * trusted[:, 0]"),
    "never_updated__plain_list": ("= [nn.Linear(a, b)", "= nn.ModuleList(nn.Linear(a, b)", "[1:])]", "[1:]))"),
    "never_updated__vocabulary_resized_late": ("model.train()", "optimizer = torch.optim.AdamW(model.parameters())"),
    "nothing_loaded__best_state_not_copied": ("model.state_dict()", "__import__('copy').deepcopy(model.state_dict())"),
    "nothing_loaded__whole_checkpoint": ("(checkpoint, strict", "(checkpoint['weights'], strict"),
    "ranks_not_synced__forward_on_module": ("unwrapped(x[rows])", "model(x[rows])"),
    "ranks_not_synced__no_sync_never_left": ("piece == PIECES", "piece == PIECES - 1"),
    "softmax_wrong_axis__over_the_batch": ("dim=0", "dim=1"),
    "softmax_wrong_axis__size_one_attention": ("dim=-1", "dim=1"),
    "update_lost__bfloat16_embeddings": (", dtype=torch.bfloat16", ""),
    "update_lost__norm_gains_stay_one": (".to(torch.bfloat16)", ""),
    "wrong_mode__dropout_built_in_forward": ("nn.Dropout(0.4)(hidden)", "F.dropout(hidden, 0.4, self.training)"),
    "wrong_mode__validation_without_eval": (
        "error = error_rate()",
        "model.eval(); error = error_rate(); model.train()",
    ),
}


def programs(kind):
    paths = sorted((CORPUS / kind).glob("*.py"))
    assert paths
    is_heavy = {path: any(word in path.read_text() for word in ("lightning", "transformers")) for path in paths}
    return [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * is_heavy[path]) for path in paths]


def warnings_of(program, folder):
    """The rule and place of each. Only a program that starts processes gets one of its own."""
    if "fork" in program.read_text():
        result = run(folder, program)
        assert (result.status, result.hits) == (0, []), result.stderr
        return [(each["rule"], each["origin"]["file"], each["origin"]["line"]) for each in result.warnings]
    with watching("harm", check="auto") as seen:
        variables = execute(program)
        variables.get("main", lambda: None)()
    assert seen.hits == []
    return [(each.rule, each.origin.file, each.origin.line) for each in seen.warnings]


@pytest.mark.parametrize("program", programs("faults"))
@pytest.mark.sampled(6)
def test_a_fault_gets_its_rule_on_a_marked_line_and_no_other(program, tmp_path):
    ((rule, file, line),) = set(warnings_of(program, tmp_path))
    assert (rule, file) == (program.stem.partition("__")[0].replace("_", "-"), str(program))
    assert line in marked(program)


@pytest.mark.parametrize("program", programs("faults"))
@pytest.mark.sampled(5)
def test_a_mended_fault_gets_nothing(program, tmp_path):
    text, changes = program.read_text(), MENDS[program.stem]
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / program.name).write_text(text)
    assert warnings_of(tmp_path / program.name, tmp_path) == []


@pytest.mark.parametrize("program", programs("healthy"))
@pytest.mark.sampled(8)
def test_a_sound_program_gets_nothing(program, tmp_path):
    assert warnings_of(program, tmp_path) == []
