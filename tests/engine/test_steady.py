"""The short way through a healthy step changes nothing that the user is told, whatever happens next."""

import gc
from collections import Counter

import pytest
import torch

from tests.support.older_torch import skip_unless_saved_tensors_show
from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.core import get_engine
from torch_dap.engine.rewind.steady import Steady

STEP = 50

PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head, self.drop = nn.Linear(4, 4), nn.Linear(4, 3), nn.Dropout(0.1)
        self.many = nn.ParameterList(torch.ones(4) for _ in range({many}))
    def forward(self, x, keep):
        hidden = (self.drop(self.inner(x)) + 3 + sum(self.many)) * keep
        {forward}
        return self.head(hidden)

net = Net()
model = {model}
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
for step in range(STEP + {more}):
    is_late = step == STEP
    x, keep, target = torch.rand(4, 4) + 1, torch.ones(4, 1), torch.randint(3, (4,))
    keep[2] = not is_late
    {before}
    optimizer.zero_grad()
    out = model(x, keep)
    {between}
    loss = F.cross_entropy(out, target)
    loss.backward()
    {after}
    optimizer.step()  # STEP
"""
NORMALISED = "hidden = hidden / hidden.norm(dim=-1, keepdim=True)  # BLAMED"
ROOT = "hidden = hidden * hidden.square().sum(-1, keepdim=True).sqrt()  # BLAMED"
COMPILED = 'torch.compile(net, backend="aot_eager"); net.drop.p = 0.0'

HITS = {
    "forward": {"forward": NORMALISED},
    "backward": {"forward": ROOT},
    "backward, with many small gradients": {"forward": ROOT, "many": 30},
    "compiled forward": {"forward": NORMALISED, "model": COMPILED},
    "compiled backward": {"forward": ROOT, "model": COMPILED},
    "the batch": {"before": "x = x * (keep / keep)  # BLAMED"},
    "the loss": {"between": "if is_late: out = out * keep.log()  # BLAMED"},
    "the backward of the loss": {"between": "if is_late: out = (out.abs() * keep).sqrt()  # BLAMED"},
    "a hook in the call": {"forward": "hidden = hidden + 1; hidden.register_hook(lambda g: g * keep / keep)  # BLAMED"},
    "a read in the call": {"forward": "(keep.min() / keep.min()).item()  # BLAMED"},
    "a gradient changed by hand": {"after": "net.head.bias.grad.div_(keep.min())  # BLAMED"},
    "a rate that a hook sets": {
        "model": "net; spoil = lambda each, *_: each.param_groups[0].update(lr=math.nan) if is_late else None",
        "before": "if step == 49: optimizer.register_step_pre_hook(spoil)",
    },
    "a read after the state was cleared": {
        "before": "if step == 47: optimizer.state.clear()",
        "between": "(keep.min() / keep.min()).item()  # BLAMED",
    },
    "the optimizer's state": {"forward": "hidden = hidden + 1e25 * (1 - keep)"},
}
ERRORS = {
    "a shape in the call": ({"before": "if is_late: x = x.t()[:, :3]"}, "cannot be multiplied"),
    "a shape after the call": ({"between": "if is_late: out = out.t()"}, "batch_size"),
    "labels made many steps before": (
        {
            "before": "if step % 30 == 0: labels = torch.zeros(83 if step else 120).long()",
            "between": "at = 4 * (step % 30); _, target = x[:2], labels[at : at + 4]",
        },
        "labels = torch.zeros(",
    ),
    "a second backward": ({"after": "if is_late: loss.backward()"}, "freed by the backward of step 50"),
    "a write after the call": ({"between": "if is_late: x.add_(1)"}, "overwritten by add"),
    "memory held for backward": (
        {
            "forward": "hidden = hidden + (hidden.mean() * torch.zeros(1 << 22)).exp()[0]",
            "between": "if is_late: torch.empty(1 << 60, dtype=torch.uint8)",
        },
        "hidden = hidden + (hidden.mean()",
    ),
    "a graph from before the update": (
        {"before": "old = [*locals().get('old', [])[-1:], model(x, keep).sum()]; is_late and old[0].backward()"},
        "overwritten by Adam.step",
    ),
}
WARNINGS = {
    "step-skipped": {"forward": ROOT, "after": "if not net.inner.bias.grad.isfinite().all(): continue"},
    "learning-rate-stuck": {"before": "if is_late: optimizer.param_groups[0]['lr'] = 0.0", "more": 40},
}
HEALTHY = {
    "plain": {},
    "a rate that is zero for a while": {
        "before": "optimizer.param_groups[0]['lr'] = 1e-3 * (not 55 < step < 85)",
        "more": 45,
    },
    "a rate that is zero at another line": {
        "after": "if 55 < step < 85: optimizer.param_groups[0]['lr'] = 0.0; optimizer.step(); continue",
        "before": "optimizer.param_groups[0]['lr'] = 1e-3",
        "more": 45,
    },
    "a gradient that is freed": {
        "model": "net; net.extra = nn.Parameter(torch.ones(4)); free = lambda p: p.grad.untyped_storage().resize_(0)",
        "before": "if is_late: net.extra.register_post_accumulate_grad_hook(lambda p: [free(p), None][1])",
        "forward": "hidden = hidden + self.extra",
        "after": "net.extra.grad = None",
    },
    "a new layer": {"before": "if is_late: optimizer.add_param_group({'params': net.many.append(torch.ones(4))[-1]})"},
    "a resume": {"before": "if is_late: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))"},
    "a sparse gradient": {
        "model": "net; net.table = nn.Embedding(2, 4, sparse=True).requires_grad_(False)",
        "before": "net.table.requires_grad_(step > 45)",
        "forward": "hidden = hidden + self.table(torch.ones(4, dtype=torch.long))",
        "after": "net.table.zero_grad()",
    },
}


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def written(folder, **parts):
    usual = {"forward": "", "before": "", "between": "", "after": "", "model": "net", "many": 1, "more": 4}
    return write(folder, f"STEP = {STEP}" + PROGRAM.format(**usual | parts))


def told(path):
    weights, notes = None, None
    gc.freeze()  # The help with memory counts every tensor in the process, so those of earlier runs are hidden.
    with watching("harm", check="auto") as seen:
        try:
            weights = repr([each.tolist() for each in execute(path)["net"].parameters()])
        except (RuntimeError, ValueError) as error:
            get_engine().explain_exception(error, adds_note=True)
            notes = "\n".join([str(error), *getattr(error, "__notes__", ())])
        finally:
            gc.unfreeze()
    torch.compiler.reset()
    return seen, weights, notes


def both_ways(path, monkeypatch):
    """What the short way tells, once it has been held to what the long way does."""
    taken = Counter()

    def counting(name, original):
        def begin(*arguments):
            result = original(*arguments)
            taken[name] += result is not None
            return result

        return begin

    for name in ("begin_call", "begin_backward", "begin_update"):
        monkeypatch.setattr(Steady, name, counting(name, getattr(Steady, name)))
    short = told(path)
    assert len(taken) == 3 and min(taken.values()) > 2, taken
    monkeypatch.setattr(Steady, "_state", lambda _: None)
    long = told(path)
    said = [([each.message for each in (*seen.hits, *seen.warnings)], seen.notices) for seen, _, _ in (short, long)]
    assert (said[0], short[1:]) == (said[1], long[1:])
    return short


@pytest.mark.parametrize("name", HITS)
@pytest.mark.sampled(8)
def test_a_fault_gets_its_line(tmp_path, monkeypatch, name):
    path = written(tmp_path, **HITS[name])
    hit = both_ways(path, monkeypatch)[0].hits[0]
    assert ([hit.origin.line], hit.step) == (marked(path, "BLAMED") or marked(path, "STEP"), STEP), hit.message


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_gets_its_help(tmp_path, monkeypatch, name):
    parts, expected = ERRORS[name]
    if name in ("a write after the call", "memory held for backward"):
        skip_unless_saved_tensors_show()
    _, _, notes = both_ways(written(tmp_path, **parts), monkeypatch)
    assert expected in notes and f"torch-dap (step {STEP})" in notes


@pytest.mark.parametrize("rule", WARNINGS)
def test_a_warning_is_said(tmp_path, monkeypatch, rule):
    seen, _, _ = both_ways(written(tmp_path, **WARNINGS[rule]), monkeypatch)
    assert ([each.rule for each in seen.warnings], seen.hits) == ([rule], [])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_quiet_and_ends_as_under_plain_python(tmp_path, monkeypatch, name):
    path = written(tmp_path, **HEALTHY[name])
    seen, weights, _ = both_ways(path, monkeypatch)
    assert (seen.hits, seen.warnings) == ([], [])
    assert weights == repr([each.tolist() for each in execute(path)["net"].parameters()])
