"""Under "auto", faults that come after the first steps are found by running calls again, which leaves no mark."""

import copy
import random
import sys

import numpy as np
import pytest
import torch

from tests.support.programs import execute, marked, python, run, watching, write
from torch_dap import TensorBreak, guard

#: Late enough for the checks to have gone dormant, unless the program has `stirs` set.
LATE = 45

TRAIN = f"""
stirs = False

def batches():
    for step in range({LATE + 2}):
        if stirs and step == {LATE - 3}:
            torch.zeros(1).log().exp()
        keep = torch.ones(4, 1)
        keep[2] = step != {LATE}
        yield torch.rand(4, 4) + 1, keep

def train(model, loss_of=lambda out: out.square().mean(), optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    for x, keep in batches():
        loss = loss_of(model(x, keep))  # CALL
        optimizer.zero_grad()
        loss.backward()  # BACKWARD
        optimizer.step()  # STEP

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head, self.drop = nn.Linear(4, 4), nn.Linear(4, 2), nn.Dropout(0.1)
"""

FORWARD = """
class Net(Base):
    def forward(self, x, keep):
        hidden = (self.drop(self.inner(x)) + 1) * keep
        return self.head(hidden / hidden.norm(dim=-1, keepdim=True))  # ORIGIN
"""
BACKWARD = """
class Net(Base):
    def forward(self, x, keep):
        hidden = (self.drop(self.inner(x)) + 1) * keep
        return self.head(hidden * hidden.square().sum(-1, keepdim=True).sqrt())  # ORIGIN
"""

#: Each trains a `Net`, whose fault is in its forward or in its backward.
LOOPS = {
    "plain": "train(Net())",
    "accumulation": """
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
staging = torch.empty(4, 1)
for x, keep in batches():
    for part in (torch.ones(4, 1), keep, torch.ones(4, 1)):
        model(x, staging.copy_(part)).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
""",
    "autocast and GradScaler": """
model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=16.0)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for x, keep in [*batches()][:-1] + [(torch.ones(4, 4), torch.zeros(4, 1))] * 12:
    with torch.autocast("cpu", torch.float16):
        loss = model(x, keep).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
""",
    **{
        f"checkpoint, reentrant={reentrant}, {where}": f"""
from torch.utils.checkpoint import checkpoint
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.net = nn.Linear(4, 4), Net()
    def forward(self, x, keep):
        return checkpoint(self.net, self.first(x), keep, use_reentrant={reentrant})
model = Outer()
train({call}, optimizer=torch.optim.Adam(model.parameters()))
"""
        for reentrant in (True, False)
        for where, call in (("inside", "model"), ("outside", "model.forward"))
    },
    "double backward": """
model = Net()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in batches():
    (slope,) = torch.autograd.grad(model(x.requires_grad_(), keep).sum(), x, create_graph=True)
    optimizer.zero_grad()
    slope.square().mean().backward()
    optimizer.step()
""",
    "a gradient inside the call": """
class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def forward(self, x, keep):
        return torch.autograd.grad(self.net(x.requires_grad_(), keep).sum(), x, create_graph=True)[0]
train(Forces())
""",
    "two models and optimizers": """
generator, critic = Net(), nn.utils.spectral_norm(nn.Linear(2, 1))
of_generator, of_critic = (torch.optim.Adam(net.parameters()) for net in (generator, critic))
for x, keep in batches():
    fake = generator(x, keep)
    of_critic.zero_grad()
    (critic(fake.detach()) - critic(x[:, :2])).mean().backward()
    of_critic.step()
    of_generator.zero_grad()
    critic(fake).mean().neg().backward()
    of_generator.step()
""",
    "a cell in a loop": """
model, cell = Net(), nn.GRUCell(2, 4)
optimizer = torch.optim.Adam([*model.parameters(), *cell.parameters()])
for x, keep in batches():
    for time in range(4):
        x = cell(model(x, keep if time == 1 else torch.ones(4, 1)), x)
    optimizer.zero_grad()
    x.sum().backward()
    optimizer.step()
""",
    "a closure": """
model = Net()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in batches():
    def closure():
        optimizer.zero_grad()
        model(x, keep).mean().backward()
    optimizer.step(closure)
""",
    "a module that trains itself": """
class Loop(nn.Module):
    def forward(self):
        train(Net())
Loop()()
""",
    "compiled": 'train(torch.compile(Net().eval(), backend="aot_eager", fullgraph=True))',
    "Module.compile": """
model = Net().eval()
model.compile(backend="aot_eager", fullgraph=True)
train(model)
""",
    "a compiled part": """
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(Net().eval(), backend="aot_eager")
    def forward(self, x, keep):
        return self.net(x + 1, keep) * 2
train(Outer())
""",
    "a compiled step": """
model = Net().eval()
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
@torch.compile(backend="aot_eager")
def step(x, keep):
    optimizer.zero_grad()
    model(x, keep).square().mean().backward()
    optimizer.step()
for x, keep in batches():
    step(x, keep)
""",
}

OTHER_FAULTS = {
    "validation": FORWARD
    + """
model = Net()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in batches():
    with torch.no_grad():
        model.eval()(x, keep).argmax(-1)
    model.train()(x, torch.ones(4, 1)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "a read inside the call": """
class Net(Base):
    def forward(self, x, keep):
        self.share = (keep.min() / keep.min()).item()  # ORIGIN
        return self.head(x)
train(Net())
""",
    "the second order alone": """
class Net(Base):
    def forward(self, x, keep):
        return self.head((self.inner(x).abs() * keep) ** 1.5)  # ORIGIN
"""
    + LOOPS["double backward"],
    "a buffer": """
class Net(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))
    def forward(self, x, keep):
        self.average.lerp_(keep.min() / keep.min(), 0.1)  # ORIGIN
        return self.head(x)
train(Net())
""",
    "running statistics": """
class Net(Base):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
    def forward(self, x, keep):
        return self.head(self.norm(x * (1 + 1e25 * (1 - keep))))  # ORIGIN
train(Net())
""",
}


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def late(tmp_path, body, condition="harm", check="auto"):
    path = write(tmp_path, TRAIN + body)
    with watching(condition, check=check) as seen:
        seen.variables = execute(path)
    return path, seen


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("net", [FORWARD, BACKWARD], ids=["forward", "backward"])
@pytest.mark.sampled(6)
def test_a_late_fault_gets_its_line(tmp_path, net, loop):
    path, seen = late(tmp_path, net + LOOPS[loop])
    hit = seen.hits[0]
    assert hit.origin.line in marked(path), hit.message
    assert hit.step >= LATE and (hit.rewound, hit.origin.address, seen.notices) == (True, None, [])


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("net", [FORWARD, BACKWARD], ids=["forward", "backward"])
@pytest.mark.sampled(3)
def test_so_does_one_that_comes_soon_after_a_harmless_inf(tmp_path, net, loop):
    path, seen = late(tmp_path, "stirs = True" + net + LOOPS[loop])
    hit = seen.hits[0]
    assert hit.origin.line in marked(path) and hit.step >= LATE and hit.rewound, hit.message


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_a_late_fault_that_never_reaches_the_loss_gets_its_line(tmp_path, name):
    path, seen = late(tmp_path, OTHER_FAULTS[name])
    hit = seen.hits[0]
    assert (hit.origin.line, hit.step, hit.rewound) == (*marked(path), LATE, True), hit.message


WITH_A_CLOSURE = """
optimizer = torch.optim.Adam(models[0].parameters())
for x, keep in batches():
    optimizer.step(lambda: (optimizer.zero_grad(), models[0](x, keep).mean().backward()))
"""


@pytest.mark.parametrize("loop", ["train(models[0])", WITH_A_CLOSURE], ids=["plain", "closure"])
@pytest.mark.parametrize("net", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_the_hit_comes_while_the_weights_are_good(tmp_path, net, loop):
    path, models = write(tmp_path, TRAIN + net + "models.append(Net())\n" + loop), []
    with pytest.raises(TensorBreak) as caught, guard(check="auto"):
        execute(path, models=models)
    assert caught.value.hit.rewound and all(each.isfinite().all() for each in models[0].parameters())
    assert copy.copy(caught.value).hit.rewound


def test_an_overflow_in_optimizer_state_is_found(tmp_path):
    body = """
class Net(Base):
    def forward(self, x, keep):
        return self.head(x) * (1 + 1e25 * (1 - keep))
train(Net(), loss_of=torch.sum)
"""
    path, seen = late(tmp_path, body)
    assert "exp_avg_sq" in seen.hits[0].message
    assert (seen.hits[0].origin.line, seen.hits[0].step) == (*marked(path, "STEP"), LATE)


def test_a_fault_that_does_not_recur_names_the_call(tmp_path):
    body = """
import os
class Net(Base):
    def forward(self, x, keep):
        is_first = keep.min() == 0 and os.environ.pop("SPOIL_ONCE", None)
        return self.head(x) * (math.nan if is_first else 1)
os.environ["SPOIL_ONCE"] = "1"
train(Net())
"""
    path, seen = late(tmp_path, body)
    assert seen.hits[0].origin.line in marked(path, "CALL")
    assert "Net made it, and did not when it ran again" in seen.hits[0].message


SKIPPING = """
import random
calls = 0
class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.norm, self.spectral = nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4))
        self.register_buffer("queue", torch.zeros(4))
        self.count, self.log, self.generator = 0, [], torch.Generator().manual_seed(1)
    def forward(self, x, keep):
        global calls
        calls += 1
        self.count += 1
        self.log.append(self.count)
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        x = self.spectral(self.norm(x.mul_(2))) + noise + self.queue
        self.queue.add_(0.01 * x.detach().mean(0))
        return super().forward(x, keep)
random.seed(0), np.random.seed(0)
model = Stateful()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in batches():
    optimizer.zero_grad()
    model(x, keep).square().mean().backward()
    if all(each.grad.isfinite().all() for each in model.parameters()):
        optimizer.step()
"""


@pytest.mark.parametrize("net", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_a_job_that_skips_its_bad_batch_ends_as_under_plain_python(tmp_path, net):
    def ending(variables):
        model = variables["model"]
        tensors = [*model.state_dict().values(), variables["x"], torch.get_rng_state(), model.generator.get_state()]
        tensors += (each.grad for each in model.parameters())
        return [each.tolist() for each in tensors], model.log, variables["calls"], random.random(), np.random.rand()

    path, seen = late(tmp_path, net + SKIPPING)
    assert ending(seen.variables) == ending(execute(path))
    (warning,) = (each for each in seen.warnings if each.rule == "step-skipped")
    assert (seen.hits, warning.origin.line, warning.rewound) == ([], *marked(path), True)


UNUSUAL_BACKWARDS = {
    "after the steps of a critic": """
model, critic = Net(), nn.Linear(2, 1)
optimizer, critics = torch.optim.Adam(model.parameters()), torch.optim.Adam(critic.parameters())
for x, keep in list(batches())[-10:]:
    fake = model(x, keep)
    for _ in range(5):
        critics.zero_grad(), critic(fake.detach()).mean().backward(), critics.step()
    optimizer.zero_grad(), critic(fake).mean().backward(), optimizer.step()
""",
    "before compiled clipping": """
model = nn.ModuleList([nn.Linear(2, 2), Net()])
optimizer = torch.optim.SGD(model.parameters())
@torch.compile(backend="eager")
def step(x, keep):
    optimizer.zero_grad()
    model[0](model[1](x, keep)).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
for x, keep in batches():
    step(x, keep)
""",
    "with a leaf that the call makes": """
class Frozen(Net):
    def forward(self, x, keep):
        return super().forward((x * 1).requires_grad_(), keep)
model = Frozen()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in batches():
    optimizer.zero_grad()
    (loss := model(x, keep).mean()).backward()
    if all(each.grad.isfinite().all() for each in model.parameters()):
        optimizer.step()
""",
    "with the optimizer inside it": """
model = Net()
optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
def update(parameter):
    optimizers[parameter].step(), optimizers[parameter].zero_grad()
for each in model.parameters():
    each.register_post_accumulate_grad_hook(update)
for x, keep in batches():
    model(x, keep).mean().backward()
""",
}


@pytest.mark.parametrize("name", UNUSUAL_BACKWARDS)
def test_a_late_fault_in_an_unusual_backward_gets_its_line(tmp_path, name):
    path, seen = late(tmp_path, BACKWARD + UNUSUAL_BACKWARDS[name])
    first = (seen.hits or [each for each in seen.warnings if each.rule == "step-skipped"])[0]
    assert first.step >= LATE and first.origin and first.origin.line in marked(path), first.message
    assert ["stays watched" in each for each in seen.notices] == [True] * ("inside" in name)


def test_a_buffer_that_is_written_through_data_has_its_old_value_in_the_rerun(tmp_path):
    body = f"""
class Net(Base):
    def forward(self, x, keep):
        self.count.data.add_(1)
        return self.head(x) / (self.count - {LATE + 1})  # ORIGIN
model = Net()
model.register_buffer("count", torch.zeros(()))
train(model)
"""
    path, seen = late(tmp_path, body)
    assert (seen.hits[0].origin.line, seen.variables["model"].count) == (*marked(path), LATE + 2)


def test_draws_that_were_not_kept_are_not_put_down_to_the_hardware_and_are_kept_from_then_on(tmp_path):
    body = """
import random
class Net(Base):
    def forward(self, x, keep):
        if keep.min() == 0 and random.random() == fatal:
            return self.head(x) / 0 * 0  # ORIGIN
        return self.head(x)
random.seed(0)
fatal, model = random.random(), Net()
optimizer = torch.optim.Adam(model.parameters())
for x, keep in [*batches(), *list(batches())[-2:]]:
    random.seed(0), optimizer.zero_grad()
    model(x, keep).mean().backward()
    if all(each.grad.isfinite().all() for each in model.head.parameters()):
        optimizer.step()
"""
    path, seen = late(tmp_path, body)
    first, second = (each for each in seen.warnings if each.rule == "step-skipped")
    assert "with other random numbers" in first.message and second.origin.line in marked(path)


def test_a_learning_rate_that_turns_nan_is_named_as_a_number(tmp_path):
    body = f"""
model = nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < {LATE} else math.nan)
for x, _ in batches():
    optimizer.zero_grad(), model(x).mean().backward(), optimizer.step(), schedule.step()
"""
    assert "a Python number that is NaN" in late(tmp_path, body)[1].hits[0].message


def test_a_rewind_puts_back_what_a_parameters_hook_and_another_file_have_counted(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/meters.py").write_text("calls = 0")
    monkeypatch.syspath_prepend(tmp_path)
    body = """
import project.meters, sys
del sys.modules["project"], sys.modules["project.meters"]
class Counting(Net):
    def forward(self, x, keep):
        project.meters.calls += 1
        return super().forward(x, keep)
model, norms = Counting(), []
model.head.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
train(model, optimizer=torch.optim.SGD(model.head.parameters()))
"""
    _, seen = late(tmp_path, BACKWARD + body)
    assert seen.hits[0].rewound
    assert (seen.variables["project"].meters.calls, len(seen.variables["norms"])) == (LATE + 2, LATE + 2)


def test_another_models_old_gradients_are_not_blamed_on_this_backward(tmp_path):
    body = """
class Net(Base):
    def forward(self, x, keep):
        return self.head(x)
other = nn.Linear(2, 2)
other(torch.ones(2)).sum().backward()
other.weight.grad.numpy()[:] = math.nan
train(Net())
"""
    assert late(tmp_path, body)[1].hits == []


@pytest.mark.parametrize(
    "compiled",
    [
        "torch.compile(net, backend=backend, fullgraph=True)",
        "net.compile(backend=backend, fullgraph=True) or net",
        "torch.compile(lambda x, keep: net(x, keep).relu(), backend=backend, fullgraph=True)",
    ],
)
def test_compiled_code_is_compiled_once_and_runs_in_every_step(tmp_path, compiled):
    body = f"""
graphs, runs = [], []
def backend(graph, _):
    graphs.append(graph)
    return lambda *inputs: runs.append(1) or graph(*inputs)
net = Net().eval()
train({compiled}, optimizer=torch.optim.Adam(net.parameters()))
"""
    _, seen = late(tmp_path, FORWARD + body)
    assert seen.hits[0].rewound and seen.notices == []
    assert (len(seen.variables["graphs"]), len(seen.variables["runs"])) == (1, LATE + 2)


def test_a_breakpoint_in_the_program_does_not_stop_again(tmp_path, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(None))
    body = """
class Stopping(Net):
    def forward(self, *inputs):
        breakpoint()
        return super().forward(*inputs)
train(Stopping())
"""
    _, seen = late(tmp_path, FORWARD + body)
    assert seen.hits[0].rewound and len(stops) == LATE + 2


def test_torchs_warning_of_a_conversion_names_the_programs_line(tmp_path):
    path = write(tmp_path, "loss = torch.ones(1, requires_grad=True).sum()\nfloat(loss)")
    plain = python(path).stderr
    assert "UserWarning" in plain and plain in run(tmp_path, path).stderr


def test_parameters_can_still_be_swapped(tmp_path):
    body = """
class Net(Base):
    def forward(self, x, keep):
        return self.head(x)
model = Net()
train(model)
torch.utils.swap_tensors(model.head.bias, nn.Parameter(torch.ones(2)))
train(model)
"""
    assert late(tmp_path, body)[1].hits == []


def test_a_second_training_is_cheap_although_the_first_optimizer_still_counts(tmp_path):
    body = """
first = torch.optim.SGD([torch.ones(1, requires_grad=True)])
first.step()
train(Net())
"""
    path, seen = late(tmp_path, FORWARD + body)
    hit = seen.hits[0]
    assert (hit.origin.line, hit.rewound, hit.step) == (*marked(path), True, 1)
    assert f"step 1 of this process, and step {LATE} by Adam's own count" in hit.message


def test_a_resumed_job_gets_both_counts(tmp_path):
    body = """
model = Net()
optimizer = torch.optim.Adam(model.parameters())
saved = optimizer.state_dict()
zeros = torch.zeros_like(model.inner.weight)
saved["state"][0] = {"step": torch.tensor(1000.0), "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
optimizer.load_state_dict(saved)
train(model, optimizer=optimizer)
"""
    message = late(tmp_path, FORWARD + body)[1].hits[0].message
    assert f"step {LATE} of this process, and step {1000 + LATE} by Adam's own count" in message
    assert "own count" not in late(tmp_path, FORWARD + "train(Net())")[1].hits[0].message


@pytest.mark.parametrize("check", ["auto", "op"])
def test_the_history_names_the_gradient_that_grew_first(tmp_path, check):
    body = """
model = nn.ParameterDict({"calm": torch.ones(2), "wild": torch.ones(2)})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(200):
    optimizer.zero_grad()
    (model["calm"].sum() + (1 if step < 20 else 30) * (model["wild"] - 2).square().sum()).backward()
    optimizer.step()
"""
    hit = late(tmp_path, body, check=check)[1].hits[0]
    assert hit.history.losses[0] == (0, 4.0)
    assert hit.history.first_to_grow == "wild" and "the gradient of wild, from step 2" in hit.message
    assert "▁" in hit.message and "█" in hit.message


@pytest.mark.parametrize("check", ["auto", "op"])
def test_the_history_has_the_norms_from_before_clipping(tmp_path, check):
    body = """
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 1e-3)
for factor in (1.0, 2.0, 4.0, 8.0, math.nan):
    optimizer.zero_grad()
    (weight * factor).sum().backward()
    nn.utils.clip_grad_norm_([weight], 0.1)
    optimizer.step()
"""
    norms = late(tmp_path, body, check=check)[1].hits[0].history.gradient_norms
    assert {(1, 2.0), (2, 4.0), (3, 8.0)} <= set(norms)


def test_a_graph_from_before_training_keeps_its_line(tmp_path):
    body = """
weight = torch.tensor([1.0, 0.0], requires_grad=True)
prior = weight.sqrt()  # ORIGIN
optimizer = torch.optim.SGD([weight], 0.0)
for step in range(25):
    sum([weight.sum()] * 200).backward()
    optimizer.step()
prior.sum().backward()
optimizer.step()
"""
    path, seen = late(tmp_path, body)
    assert [seen.hits[0].origin.line] == marked(path)


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_the_word_loss_is_the_value_given_to_backward_without_its_scale(tmp_path, scale):
    body = f"""
weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", {scale})
optimizer = torch.optim.SGD([weight], 0.0)
for step in range(40):
    scaler.scale((weight * step).sum()).backward()  # SPIKE
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""
    path, seen = late(tmp_path, body, "34.5 < loss < 35.5")
    (hit,) = seen.hits
    assert (hit.step, hit.at.line) == (35, *marked(path, "SPIKE")) and "loss = 35" in hit.message


@pytest.mark.slow
@pytest.mark.long
def test_an_overflow_that_compiled_code_does_not_have_is_no_hit(tmp_path):
    body = """
rms = torch.compile(lambda x: (x * x).mean(-1).sqrt())
(rms(torch.full((4, 8), 300.0, dtype=torch.float16)) * torch.ones(4, requires_grad=True)).sum().backward()
"""
    _, seen = late(tmp_path, body)
    assert (seen.hits, seen.warnings, seen.notices) == ([], [], [])
