"""Training loops that meet a NaN in step `AT`, early and after the steps that "auto" watches in full.

In `loops/survived.txt` a comment names the warnings of its line. In `loops/harmed.txt` ORIGIN marks the line to blame.
"""

import gc
import re
from pathlib import Path

import pytest

from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.base.nonfinite_rules import NONFINITE_RULES
from torch_dap.engine.core import get_engine

SETTING = """\
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
opt = torch.optim.SGD(model.parameters(), 0.05)
def batches(count=AT + 14):
    for step in range(count):
        yield step, torch.randn(8, 4), torch.randint(3, (8,))
def learn(loss, opt=opt):
    opt.zero_grad()
    loss.backward()
    opt.step()
def train(count=AT):
    for _, x, y in batches(count):
        learn(F.cross_entropy(model(x), y))
"""

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize(("check", "at"), [("op", 3), ("auto", 33)], ids=["early", "late"]),
]


@pytest.fixture(autouse=True)
def without_older_objects():
    """The search for optimizers would find those of other tests, and take long over it."""
    gc.freeze()
    yield
    gc.unfreeze()


def loops(name):
    _, *parts = re.split(r"^### (.*)\n", (Path(__file__).parent / "loops" / name).read_text(), flags=re.MULTILINE)
    return pytest.mark.parametrize("body", parts[1::2], ids=parts[::2])


@loops("survived.txt")
@pytest.mark.sampled(9)
def test_a_loop_that_survives_gets_its_warnings_and_no_hit(tmp_path, body, check, at):
    path = write(tmp_path, SETTING + body)
    with watching("harm", check=check) as seen:
        execute(path, AT=at)
    assert [hit.message for hit in seen.hits] == []
    wanted = {(rule.name, line) for rule in NONFINITE_RULES for line in marked(path, rule.name)}
    assert {(warning.rule, warning.origin.line) for warning in seen.warnings} == wanted


@loops("harmed.txt")
@pytest.mark.sampled(7)
def test_a_loop_that_is_harmed_gets_a_hit_on_its_line(tmp_path, body, check, at):
    path = write(tmp_path, SETTING + body)
    with watching("harm", check=check) as seen:
        try:
            execute(path, AT=at)
        except (SystemExit, ValueError) as error:
            seen.hits += filter(None, [get_engine().harm_of_uncaught(error)])
    assert [seen.hits[0].origin.line] == marked(path), seen.hits[0].message


def test_a_closure_that_clears_a_gradient_which_was_used_has_skipped_nothing(tmp_path, check, at):
    body = """
opt = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)
for step, x, y in batches(AT + 1):
    def closure():
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y) + (model[2].bias.square().sum() * (step != AT)).sqrt()  # ORIGIN
        loss.backward()
        return loss
    opt.step(closure)
"""
    path = write(tmp_path, SETTING + body)
    with watching("harm", check=check) as seen:
        execute(path, AT=at)
    assert ([seen.hits[0].origin.line], [each.rule for each in seen.warnings]) == (marked(path), [])
