"""Late in a run, a fault in backward keeps its line wherever the gradient goes, and however the model has changed."""

import gc
import weakref

import pytest

from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.rewind import inputs
from torch_dap.engine.rewind.callees import Callee

STEP = 54
PROGRAM = """
from copy import deepcopy
from torch.func import functional_call

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head, self.context = nn.Linear(4, 4), nn.Linear(4, 3), torch.zeros(4)
        self.extra, self.points = {{}}, nn.Parameter(torch.ones(4))
    def forward(self, x, keep=1.0, code=None):
        hidden = self.inner(x) + self.context + self.points
        {forward}
        return self.head(hidden)

class Encoder(nn.Linear):
    def forward(self, x, keep):
        return (super().forward(x).square() * keep).sqrt(){encoder}

torch.manual_seed(0)
net, encoder, scores = Net(), Encoder(4, 4), nn.Parameter(torch.ones(4))
codes = [torch.full((4,), float(step != STEP), requires_grad=True) for step in range(STEP + 1)]
Optimizer = torch.optim.Adam
{setup}
optimizer = Optimizer([*net.parameters(), *encoder.parameters(), scores, *codes], 1e-3)
def refill():
    optimizer.param_groups[0]["params"] = [*net.parameters(), *encoder.parameters(), scores, *codes]
for step in range(STEP + 1):
    x, keep, target = torch.rand(4, 4), torch.tensor(float(step != STEP)), torch.randint(3, (4,))
    optimizer.zero_grad()
    {before}
    F.cross_entropy({call}, target).backward()
    optimizer.step()
"""


def root_of(tensor):
    return f"hidden = hidden + ({tensor}.square() * keep).sqrt()  # BLAMED"


IN_ENCODER = {"encoder": "  # BLAMED"}
CODE = "hidden = hidden + code.sqrt()  # BLAMED"
CASES = {
    "a parameter that was replaced": {
        "before": "if step == STEP - 4: net.points = nn.Parameter(torch.ones(4)); refill()",
        "forward": root_of("self.points"),
    },
    "a parameter that was replaced in this very step": {
        "before": "if step == STEP: net.points = nn.Parameter(torch.ones(4)); refill()",
        "forward": root_of("self.points"),
    },
    "a layer that was made anew": {
        "before": "if step == STEP: net.inner = nn.Linear(4, 4); refill()",
        "forward": root_of("self.inner.bias"),
    },
    "a layer that was made before training, and put in late": {
        "setup": "spare = nn.Linear(4, 4)",
        "before": "if step == STEP: net.inner = spare; refill()",
        "forward": root_of("self.inner.bias"),
    },
    "weights that were assigned": {
        "before": "if step == STEP - 4: net.load_state_dict(deepcopy(net.state_dict()), assign=True); refill()",
        "forward": root_of("self.points"),
    },
    "a tensor in a dict that was replaced": {
        "setup": "net.extra[0] = codes[0]",
        "before": "if step == STEP - 4: net.extra[0] = codes[0] = torch.ones(4, requires_grad=True); refill()",
        "forward": root_of("self.extra[0]"),
    },
    "a code for each sample": {"forward": CODE, "call": "net(x, code=codes[step])"},
    "a parameter as an argument": {
        "setup": "codes = list(map(nn.Parameter, codes))",
        "forward": CODE,
        "call": "net(x, code=codes[step])",
    },
    "an input that gets a gradient": {
        "before": "x = (x * keep).requires_grad_(); optimizer.add_param_group({'params': x})",
        "forward": "hidden = hidden + x.sqrt()  # BLAMED",
    },
    "another call's result in an attribute": {"before": "net.context = encoder(x, keep)", **IN_ENCODER},
    "the same, only late": {"before": "if step == STEP: net.context = encoder(x, keep)", **IN_ENCODER},
    "the same, replaced before backward": {
        "before": "net.context = encoder(x, keep); out = net(x); net.context = torch.zeros(4)",
        "call": "out",
        **IN_ENCODER,
    },
    "an operation's result in an attribute": {"before": "net.context = (scores * keep).sqrt()  # BLAMED"},
    "a hypernetwork": {"call": "functional_call(net, {'inner.weight': encoder(x, keep).view(4, 4)}, x)", **IN_ENCODER},
    "inside functional_call": {
        "call": "functional_call(net, {'points': scores * keep}, x)",
        "forward": "hidden = hidden + self.points.abs().sqrt()  # BLAMED",
    },
    "inside functional_call, on leaves": {
        "call": "functional_call(net, {'points': codes[step]}, x)",
        "forward": "hidden = hidden + self.points.abs().sqrt()  # BLAMED",
    },
    "an attribute that is set before another model's backward": {
        "before": "net.context = encoder(x, keep).tanh(); net(x); encoder(x, 1).sum().backward()",
        **IN_ENCODER,
    },
    "functional_call as the fourth call of each step": {
        "before": "others = net(x) + net(x) + net(x); weights = {'points': (scores * keep).sqrt()}  # BLAMED",
        "call": "others + functional_call(net, weights, x)",
    },
    "fast weights of a second order": {
        "before": "(g,) = torch.autograd.grad(net(x).square().mean(), net.points, create_graph=True)",
        "call": "functional_call(net, {'points': (net.points - 0.1 * g) * keep}, x)",
        "forward": "hidden = hidden + self.points.abs().sqrt()  # BLAMED",
    },
    "the first state of a cell": {
        "before": "net.context = encoder(x, keep).tanh(); net(x)",
        "forward": "self.context = hidden",
        **IN_ENCODER,
    },
    "a result that is left in an argument": {
        "before": "batch = {}; net(x, keep, batch)",
        "forward": "code['h'] = (hidden.sigmoid() * keep).sqrt(); return  # BLAMED",
        "call": "batch['h']",
    },
    "a result that the next call overwrites": {
        "setup": "head = nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(3, 3))",
        "forward": "return (self.head(hidden).sigmoid() * keep).sqrt() + 1  # BLAMED",
        "call": "head(net(x, keep))",
    },
    "an input to which the result is added": {
        "before": "state = encoder(x, 1) * keep; state += net(x, code=state)[:, :1]",
        "forward": CODE,
        "call": "state",
    },
    "the call that made such an input": {
        "before": "state = encoder(x, keep) + 1; state += net(x, code=state)[:, :1]",
        "forward": "hidden = hidden + code",
        "call": "state",
        **IN_ENCODER,
    },
    "data to which the result is added": {
        "before": "state = torch.zeros(4, 4); state += net(x, keep, state)[:, :1]",
        "forward": root_of("self.points") + "\n        hidden = hidden + code.sqrt()",
        "call": "state",
    },
    "a buffer that is filled for each call": {
        "before": "buffer = torch.empty(2)",
        "forward": "keep = keep.clone()\n        " + root_of("self.points"),
        "call": "sum(net(x, buffer.fill_(each)[0]) for each in (keep, 1, 1))",
    },
    "a divisor that is counted down after the call": {
        "before": "left = torch.ones(()); out = net(x, keep, left); left -= 1",
        "forward": root_of("self.points") + "\n        hidden = hidden / code.clone()",
        "call": "out",
    },
    "a sparse gradient": {
        "setup": "net.table = nn.Embedding(3, 4, sparse=True); Optimizer = torch.optim.SGD",
        "forward": root_of("self.table(torch.tensor([0, 1, 1, 2]))"),
    },
    "a sparse gradient that is added to": {
        "setup": "net.table = nn.Embedding(3, 4, sparse=True); Optimizer = torch.optim.SGD",
        "before": "net(x, keep).sum().backward()",
        "forward": root_of("self.table(torch.tensor([0, 1, 1, 2]))"),
        "call": "net(x)",
    },
    "the first call of a rollout in place that has just grown longer": {
        "before": "state = torch.zeros(4, 4); keeps = [keep] + [1] * (11 if step == STEP else 1)",
        "forward": root_of("self.points") + "\n        hidden = hidden + code",
        "call": "[state.add_(net(x, each, state)[:, :1]) for each in keeps][-1]",
    },
    "a chunk whose base is written": {
        "before": "base = encoder(x, 1) * keep; out = net(x, code=base.chunk(4)[0]); base += 1",
        "forward": CODE,
        "call": "out",
    },
    "a result that another call ignores, before its own backward": {
        "before": "encoded = encoder(x, keep); net(x, code=encoded).sum().backward()",
        "call": "encoded",
        **IN_ENCODER,
    },
    "features that are stored, with a backward for each call": {
        "before": "net.extra.clear(); first = net(x, keep); net(x).sum().backward()",
        "forward": "hidden = self.extra[len(self.extra)] = (hidden.sigmoid() * keep).sqrt()  # BLAMED",
        "call": "first",
    },
    "a state that a cell keeps for itself": {
        "before": "net.context = torch.zeros(4); net(x, keep); net(x)",
        "call": "net(x)",
        "forward": "self.context = hidden = (hidden.sigmoid() * keep).sqrt()  # BLAMED",
    },
    "the first of many calls that each replace a list of results": {
        "call": "sum(net(x, keep if turn == 0 else 1) for turn in range(12))",
        "forward": "self.results = [hidden := (hidden.sigmoid() * keep).sqrt()]  # BLAMED",
    },
    "the first of four such calls, with another backward between two steps' calls": {
        "before": "net(x).sum().backward()",
        "call": "sum(net(x, each) for each in (keep, 1, 1, 1))",
        "forward": "self.results = [hidden := (hidden.sigmoid() * keep).sqrt()]  # BLAMED",
    },
    "the first of such calls in eval mode, whose number alternates": {
        "setup": "net.eval()",
        "call": "sum(net(x, each) for each in (keep, 1, 1)[: 1 if step % 2 else 3])",
        "forward": "self.results = [hidden := (hidden.sigmoid() * keep).sqrt()]  # BLAMED",
    },
    "an argument and a result with slots": {
        "setup": "from dataclasses import make_dataclass; Box = make_dataclass('Box', ['value'], slots=True)\n"
        "Box.__module__ = '__main__'",
        "forward": "return Box(self.head((hidden.sigmoid() * code.value).sqrt()))  # BLAMED",
        "call": "net(x, code=Box(keep)).value",
    },
}


def program(folder, **parts):
    usual = {"forward": "", "encoder": "", "setup": "", "before": "", "call": "net(x, keep)"}
    return write(folder, PROGRAM.format(**usual | parts).replace("STEP", str(STEP)))


@pytest.mark.parametrize("case", CASES)
def test_the_line_is_named_before_the_update(tmp_path, case):
    path = program(tmp_path, **CASES[case])
    with watching("harm", check="auto") as seen:
        execute(path)
    hit = seen.hits[0]
    assert ([hit.origin.line], hit.origin.phase, hit.step) == (marked(path, "BLAMED"), "backward", STEP), hit.message
    assert "was about to put it in the weights" in hit.message and not seen.notices


#: What is written after a call on the first column, whether the line is still found, and what is said of the input.
WITH_NO_ROOM = {
    "columns[:, 1] = 1": (True, None),
    "columns[:, 1] = 1; columns[:, 0] = 1": (False, "had been overwritten"),
    "columns[0, 0] = 1": (True, "found with its new values"),
}


@pytest.mark.parametrize("writes", WITH_NO_ROOM)
def test_with_no_room_for_a_copy_the_report_says_if_an_input_was_overwritten(tmp_path, monkeypatch, writes):
    monkeypatch.setattr(inputs, "_MOST_BYTES", 0)
    before = f"columns = keep.repeat(4, 2); out = net(x, code=columns[:, 0]); {writes}"
    forward = "hidden = hidden + (self.points * code.clone()).sqrt()  # BLAMED"
    path = program(tmp_path, before=before, forward=forward, call="out")
    with watching("harm", check="auto") as seen:
        execute(path)
    hit, (is_found, words) = seen.hits[0], WITH_NO_ROOM[writes]
    assert ([hit.origin.line] == marked(path, "BLAMED")) is is_found
    assert words in hit.message if words else "too large to copy" not in hit.message


def test_a_replaced_parameter_is_freed(tmp_path):
    before = "if step == STEP - 4: old = weakref.ref(net.points); del optimizer.state[net.points]; "
    path = program(tmp_path, setup="import weakref", before=before + "net.points = nn.Parameter(x[0]); refill()")
    with watching("harm", check="auto") as seen:
        old = (variables := execute(path))["old"]
        gc.collect()
        assert isinstance(old, weakref.ref) and old() is None and variables["optimizer"]
    assert not seen.hits


QUIET = {
    "an argument with an old, bad gradient": {
        "before": "codes[step].grad = keep.log().expand(4).clone(); optimizer.param_groups[0]['params'] = [scores]",
        "call": "net(x, code=codes[step])",
    },
    "weights that are tied again in each step": {"before": "net.points = net.points; net.head = net.head"},
    "a module that is registered before it is built": {"before": "encoder.child = Net.__new__(Net); del encoder.child"},
}


@pytest.mark.parametrize("case", QUIET)
def test_a_healthy_habit_raises_no_alarm_and_is_not_studied_in_each_step(tmp_path, monkeypatch, case):
    lessons, learn = [], Callee.learn_reach
    monkeypatch.setattr(Callee, "learn_reach", lambda *args: lessons.append(learn(*args)))
    with watching("harm", check="auto") as seen:
        execute(program(tmp_path, **QUIET[case]))
    assert (seen.hits, seen.notices) == ([], []) and 0 < len(lessons) < STEP / 4


def test_a_teacher_whose_result_is_put_in_its_batch_keeps_no_old_graphs(tmp_path):
    before = "batch = {}; batch[0] = teacher(each := x.clone(), code=batch); inputs.append(ref(each))"
    setup = "from weakref import ref; teacher, inputs = Net().eval(), []"
    path = program(tmp_path, setup=setup, before=before + "; alive = sum(one() is not None for one in inputs)")
    with watching("harm", check="auto"):
        assert execute(path)["alive"] == 1


#: What `forward` does, and the call, which may pass on `state`.
HOLDERS = {
    "a tensor in an attribute": ("self.extra[0] = hidden", "net(each)"),
    "a list in an attribute": ("self.results = [hidden]", "net(each)"),
    "an argument that is used again": ("code[0] = hidden", "net(each, code=shared)"),
    "an argument that is returned": ("code[0] = hidden; return code", "net(each, code={})[0]"),
    "an argument in which the caller keeps the result": ("", "(batch := {}).setdefault(0, net(each, code=batch))"),
    "an input to which the result is added": ("return hidden + code", "each.add_(net(x, code=each))"),
    "a state that it detaches": ("return hidden + code.detach()", "(state := net(each, code=state).tanh())"),
}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("case", HOLDERS)
def test_calls_with_no_backward_do_not_keep_each_other_alive(tmp_path, case, mode):
    """As in a validation that lacks `no_grad`."""
    forward, call = HOLDERS[case]
    before = f"""each = x.clone()
    if step in (STEP - 20, STEP):
        net.{mode}()
        inputs = [[each := x.clone(), {call}] and ref(each) for _ in range(30)]
        alive = sum(one() is not None for one in inputs)
        net.train()"""
    setup = "from weakref import ref; shared, state = {}, torch.zeros(4, 4)"
    with watching("harm", check="auto") as seen:
        assert execute(program(tmp_path, setup=setup, before=before, forward=forward, call=call))["alive"] <= 3
    assert not seen.notices
