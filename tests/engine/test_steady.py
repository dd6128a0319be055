"""The short way through a healthy step changes nothing that the user is told, whatever happens next."""

import gc
import re
import sys
import threading
from collections import Counter

import pytest
import torch

from tests.support.older_torch import skip_unless_saved_tensors_show
from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.core import get_engine
from torch_dap.engine.ops.call_sites import Sites
from torch_dap.engine.ops.module_names import ModuleNames
from torch_dap.engine.plan import FIRST_STEPS, FULL_STEP_EVERY
from torch_dap.engine.rewind.steady.backwards import SteadyBackwards
from torch_dap.engine.rewind.steady.calls import SteadyCalls
from torch_dap.engine.rewind.steady.losses import SteadyLoss
from torch_dap.engine.rewind.steady.part import LastSite, Steady
from torch_dap.engine.rewind.steady.updates import SteadyUpdates
from torch_dap.tensors import torch_internals

STEP = 50
PARTS = {SteadyCalls: "begin", SteadyLoss: "run", SteadyBackwards: "begin", SteadyUpdates: "begin"}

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
    loss = {loss}
    loss.backward()
    {after}
    optimizer.step()  # STEP
"""
NORMALISED = "hidden = hidden / hidden.norm(dim=-1, keepdim=True)  # BLAMED"
ROOT = "hidden = hidden * hidden.square().sum(-1, keepdim=True).sqrt()  # BLAMED"
HOOK = "is_late and out.register_hook(lambda g: g * keep / keep)"
IGNORED = "if is_late: target.fill_(-100)"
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
    "a hook on the call's result": {"forward": f"out = self.head(hidden); {HOOK}; return out  # BLAMED"},
    "a loss with every label ignored": {"between": IGNORED, "loss": "F.cross_entropy(out, target)  # BLAMED"},
    "a loss as a module": {
        "model": "net; criterion = nn.CrossEntropyLoss()",
        "between": IGNORED,
        "loss": "criterion(out, target)  # BLAMED",
    },
    "a loss in a checkpoint": {
        "model": "net; from torch.utils.checkpoint import checkpoint",
        "before": "run = checkpoint if step > 47 else lambda function, *args, **_: function(*args)",
        "between": IGNORED,
        "loss": "run(F.cross_entropy, out, target, use_reentrant=False)  # BLAMED",
    },
    "the backward of a loss function": {
        "between": "weight = torch.full((3,), 1e-30 if is_late else 1.0)",
        "loss": "F.cross_entropy(out, target, weight)  # BLAMED\n    if is_late: loss = loss * 1e30",
    },
    "a draw that only the same generator repeats": {
        "before": "at = torch.Generator().manual_seed(step); torch.set_rng_state(at.get_state()); net.drop.p = 0.0",
        "forward": "hidden = hidden + (torch.rand(()) - self.draw + keep).abs().log().clamp(max=0)  # BLAMED",
        "model": f"net; net.draw = torch.rand((), generator=torch.Generator().manual_seed({STEP}))",
    },
    "under autocast": {
        "forward": "hidden = hidden + 0 * (self.inner(x).dtype != torch.bfloat16 or keep).reciprocal()  # BLAMED",
        "model": "torch.autocast('cpu', torch.bfloat16)(net)",
    },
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
    "a label out of range": ({"between": "if is_late: target = target + 3"}, "target + 3"),
    "a label overwritten after the loss": (
        {"loss": "F.cross_entropy(out, target); is_late and target.zero_()"},
        "saved for backward by nll_loss_forward",
    ),
    "a loss that was detached": ({"loss": "F.cross_entropy(out, target)\n    if is_late: loss = loss.data"}, "detach"),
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
    "a complex loss": {"after": "(model(x, keep).sum() * 1j).sum().backward(torch.tensor(1j))"},
    "a loss for each sample": {"after": "F.cross_entropy(model(x, keep), target, reduction='none').sum().backward()"},
    "a model that is dropped before backward": {
        "model": "net; other = copy.copy(net)",
        "between": "out = (other or net)(x, keep); other = step < STEP and other",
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
    usual |= {"loss": "F.cross_entropy(out, target)"}
    return write(folder, f"STEP = {STEP}" + PROGRAM.format(**usual | parts))


def told(path, check="auto"):
    weights, notes = None, None
    gc.freeze()  # The help with memory counts every tensor in the process, so those of earlier runs are hidden.
    with watching("harm", check=check) as seen:
        try:
            weights = repr([each.tolist() for each in execute(path)["net"].parameters()])
        except (RuntimeError, ValueError, IndexError) as error:
            get_engine().explain_exception(error, adds_note=True)
            notes = "\n".join([str(error), *getattr(error, "__notes__", ())])
        finally:
            gc.unfreeze()
    torch.compiler.reset()
    return seen, weights, notes and re.sub(r"(?<=Tensors hold )(\d+)\.\d+", r"\1", notes)  # The long way holds 40 kB.


def both_ways(path, monkeypatch, check="auto"):
    """What the short way tells, once it has been held to what the long way does."""
    taken = Counter()

    def counting(name, original):
        def begin(*arguments):
            result = original(*arguments)
            taken[name] += result is not None
            return result

        return begin

    for part, name in PARTS.items():
        monkeypatch.setattr(part, name, counting(part, getattr(part, name)))
    short = told(path, check)
    assert all(taken[part] > 2 for part in (PARTS if check == "auto" else (SteadyCalls, SteadyUpdates))), taken
    monkeypatch.setattr(Steady, "_state", lambda _: None)
    long = told(path, check)
    said = [([each.message for each in (*seen.hits, *seen.warnings)], seen.notices) for seen, _, _ in (short, long)]
    assert said[0] == said[1]
    assert short[1] == long[1]
    assert short[2] == long[2]
    return short


@pytest.mark.parametrize("name", HITS)
@pytest.mark.sampled(5)
def test_a_fault_gets_its_line(tmp_path, monkeypatch, name):
    path = written(tmp_path, **HITS[name])
    hit = both_ways(path, monkeypatch)[0].hits[0]
    assert ([hit.origin.line], hit.step) == (marked(path, "BLAMED") or marked(path, "STEP"), STEP), hit.message


@pytest.mark.parametrize(
    "name", ["backward", "the optimizer's state", "a gradient changed by hand", "a rate that a hook sets"]
)
@pytest.mark.sampled(2)
def test_a_fault_gets_its_line_where_every_operation_is_watched(tmp_path, monkeypatch, name):
    path = written(tmp_path, **HITS[name])
    hit = both_ways(path, monkeypatch, "op")[0].hits[0]
    assert ([hit.origin.line], hit.step) == (marked(path, "BLAMED") or marked(path, "STEP"), STEP), hit.message


def test_a_hook_after_the_call_is_not_blamed_on_the_call(tmp_path, monkeypatch):
    hit = both_ways(written(tmp_path, between=HOOK), monkeypatch)[0].hits[0]
    assert hit.step == STEP and "before watching began" not in hit.message


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.sampled(4)
def test_an_error_gets_its_help(tmp_path, monkeypatch, name):
    parts, expected = ERRORS[name]
    if name in ("a write after the call", "memory held for backward", "a label overwritten after the loss"):
        skip_unless_saved_tensors_show()
    _, _, notes = both_ways(written(tmp_path, **parts), monkeypatch)
    assert expected in notes and f"torch-dap (step {STEP})" in notes


def test_a_loss_that_ran_unwatched_has_its_line(tmp_path):
    path = written(tmp_path, after="if is_late: torch.cat([loss, out])", loss="F.cross_entropy(out, target)  # MADE")
    notes = told(path)[2]
    assert re.search(rf"tensors\[0\] got its shape at \S+:{marked(path, 'MADE')[0]}:.*\n  f32\[4,3\] +before", notes)


@pytest.mark.parametrize("rule", WARNINGS)
def test_a_warning_is_said(tmp_path, monkeypatch, rule):
    seen, _, _ = both_ways(written(tmp_path, **WARNINGS[rule]), monkeypatch)
    assert ([each.rule for each in seen.warnings], seen.hits) == ([rule], [])


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.sampled(3)
def test_a_healthy_job_is_quiet_and_ends_as_under_plain_python(tmp_path, monkeypatch, name):
    path = written(tmp_path, **HEALTHY[name])
    seen, weights, _ = both_ways(path, monkeypatch)
    assert (seen.hits, seen.warnings) == ([], [])
    assert weights == repr([each.tolist() for each in execute(path)["net"].parameters()])


@pytest.mark.parametrize(
    ("parts", "also_long"),
    [
        ({}, ()),
        ({"model": COMPILED}, ()),
        ({"forward": "hidden = hidden + torch.full((4, 4), -math.inf).triu(1).softmax(1)"}, ()),
        ({"before": "if is_late: torch.zeros(1).log().exp()"}, range(STEP, STEP + 16)),
    ],
    ids=["plain", "compiled", "a mask in the call", "an Inf between calls"],
)
def test_it_is_taken_soon_after_the_steps_that_are_watched_in_full(tmp_path, monkeypatch, parts, also_long):
    """Each step that goes the long way costs twice as much, in every period of a long job."""
    short_steps, original = set(), SteadyLoss.run

    def run(self, args):
        if (loss := original(self, args)) is not None:
            short_steps.add(get_engine().step)
        return loss

    monkeypatch.setattr(SteadyLoss, "run", run)
    told(written(tmp_path, more=470, **parts))
    settling = {*range(FIRST_STEPS + 5), *range(FULL_STEP_EVERY, FULL_STEP_EVERY + 10)}
    assert set(range(STEP + 470)) - short_steps <= settling | {*also_long}
    assert short_steps.isdisjoint(also_long[1:12])


def test_the_last_site_is_given_only_for_the_same_stack():
    sites, found = Sites(ModuleNames(get_engine().clock)), []
    last = LastSite(sites)

    def hook():
        frame = sys._getframe(1)
        found.append((last.here(frame), sites.here(frame), last._known[2]))

    def step():
        hook()

    def loop():
        for _ in range(3):
            step()
        step()
        (lambda: step())()
        hook()

    thread = threading.Thread(target=loop)  # Under pytest a stack is too deep to be remembered.
    thread.start()
    thread.join()
    assert all(given is right for given, right, _ in found)
    assert len({right for _, right, _ in found}) == 4 and found[2][2] is found[0][1]


LOSSES = """
def losses(x, classes):
    chances, other = x.sigmoid(), x.detach().flip(0).sigmoid()
    total = F.cross_entropy(x, classes) + F.nll_loss(x, classes) + F.binary_cross_entropy(chances, other)
    return total + F.mse_loss(x, other) + F.l1_loss(x, other) + F.smooth_l1_loss(x, other) + F.huber_loss(x, other)

torch.manual_seed(0)
x, classes, graphs = nn.Parameter(torch.randn(4, 3)), torch.randint(3, (4,)), []
optimizer, function = torch.optim.Adam([x]), {function}
for _ in range(STEP):
    optimizer.zero_grad()
    function(x, classes).backward()
    {update}
"""
COUNTING = "backend=lambda graph, _: graphs.append(graph) or graph"
TAKERS = {
    "plain Python": ("losses", "optimizer.step()"),
    "TorchScript": ("torch.jit.script(losses)", "optimizer.step()"),
    "the JIT's tracer": ("torch.jit.trace(losses, (x, classes), check_trace=False)", "optimizer.step()"),
    "Dynamo": (f"torch.compile(losses, fullgraph=True, {COUNTING})", "optimizer.step()"),
    "a compiled update": (f"losses; update = torch.compile(lambda: optimizer.step(), {COUNTING})", "update()"),
    "a scripted update": (
        "losses; from torch.distributed.optim import _FunctionalAdam as Adam; other = Adam([x])",
        "other.step([x.grad])",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TAKERS)
@pytest.mark.sampled(3)
def test_torch_s_compilers_take_our_wrappers_for_what_they_wrap(tmp_path, name):
    function, update = TAKERS[name]
    path = write(tmp_path, f"STEP = {STEP}" + LOSSES.format(function=function, update=update))
    owner, names = torch_internals.LOSS_FUNCTIONS
    originals = [getattr(owner, each) for each in names]
    with watching("harm", check="auto") as seen:
        watched = execute(path)
    torch.compiler.reset()
    plain = execute(path)
    assert torch.equal(watched["x"], plain["x"]) and len(watched["graphs"]) == len(plain["graphs"])
    assert (seen.hits, seen.notices) == ([], []) and [getattr(owner, each) for each in names] == originals
