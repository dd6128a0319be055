import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.programs import execute, marked, watching, write
from torch_dap.engine.core import get_engine
from torch_dap.engine.ops.regions import Region


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    strides = [draw(st.integers(0, 12)) for _ in shape]
    dtype = draw(st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.float64]))
    return torch.empty(256, dtype=dtype).as_strided(shape, strides, draw(st.integers(0, 30)))


def bytes_of(view):
    indices = itertools.product(*map(range, view.shape))
    elements = {
        view.storage_offset() + sum(i * s for i, s in zip(index, view.stride(), strict=True)) for index in indices
    }
    return {element * view.element_size() + byte for element in elements for byte in range(view.element_size())}


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(views(), views())
def test_the_overlap_of_views_agrees_with_brute_force(one, other):
    assert Region.of(one).overlaps(Region.of(other)) == bool(bytes_of(one) & bytes_of(other))


@settings(derandomize=True, max_examples=500, deadline=None)
@given(views(), st.integers(1, 40))
def test_a_view_fills_a_storage_when_it_reaches_every_byte(view, size):
    assert Region.of(view).fills(size) == (bytes_of(view) >= set(range(size))) or max(bytes_of(view)) >= size


def test_the_overlap_of_huge_interleaved_views_is_decided():
    table = torch.empty(100_000, 100_000, device="meta")
    assert not Region.of(table[:, ::2]).overlaps(Region.of(table[:, 1::2]))
    assert Region.of(table[:, 7]).overlaps(Region.of(table.t()[:, 99_999]))


def watch(seen, target, condition=None):
    get_engine().add(seen.trigger(condition, target=target))
    get_engine().sync_thread()


WRITES = {
    "itself": (lambda x: x[1].add_(1), True),
    "its base": (lambda x: x.mul_(2), True),
    "a crossing view": (lambda x: x.t()[2].zero_(), True),
    ".data": (lambda x: x.data[1, 0].fill_(5), True),
    "out=": (lambda x: torch.add(torch.ones(3), 1, out=x[1]), True),
    "another dtype": (lambda x: x.view(torch.int32)[1].zero_(), True),
    "foreach": (lambda x: torch._foreach_add_([torch.ones(1), x], 1), True),
    "an index that chooses it": (lambda x: x.index_fill_(0, torch.tensor([1]), 7), True),
    "the same values": (lambda x: x.copy_(x.clone()), True),
    "another row": (lambda x: x[0].add_(1), False),
    "the rows around it": (lambda x: x[::2].zero_(), False),
    "an index that chooses others": (lambda x: x.index_put_((torch.tensor([0, 2]),), torch.tensor(7.0)), False),
    "a copy": (lambda x: x.clone().zero_(), False),
    "its strides": (lambda x: x.t_(), False),
}


@pytest.mark.parametrize(("write", "stops"), WRITES.values(), ids=WRITES)
def test_a_watch_on_a_slice_stops_for_writes_to_its_elements(write, stops):
    x = torch.ones(3, 3)
    with watching() as seen:
        watch(seen, get_engine().target_of(x[1], "x[1]"))
        write(x)
    assert len(seen.hits) == stops


def test_a_write_shows_before_and_after_and_obeys_its_condition():
    x = torch.ones(2)
    with watching() as seen:
        watch(seen, get_engine().target_of(x, "x"), "max > 3")
        x.mul_(2)
        x.mul_(2)
    (hit,) = seen.hits
    assert (hit.origin.op, hit.inputs[0].value.tolist(), hit.outputs[0].summary) == ("mul", [2, 2], "f32[2] all 4")


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_watch_catches_every_kind_of_optimizer(options):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with watching() as seen:
        watch(seen, get_engine().target_of(model.bias, "bias"))
        model(torch.ones(2)).sum().backward()
        assert not seen.hits
        optimizer.step()
    assert [hit.origin.phase for hit in seen.hits] == ["optimizer"]


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model.weight, "data", torch.zeros(2, 2)),
        lambda model: model.double(),
        lambda model: model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True),
    ],
)
def test_a_replacement_is_reported_and_followed(replace):
    model = nn.Linear(2, 2)
    with watching() as seen:
        watch(seen, get_engine().target_of(model.weight, "weight"))
        replace(model)
        model.weight.data.add_(1)
    assert [hit.headline.replace("found ", "").split()[2] for hit in seen.hits] == ["replaced", "written"]


def test_a_watch_on_a_gradient_sees_it_set_and_accumulated():
    model = nn.Linear(2, 1)
    with watching() as seen:
        watch(seen, get_engine().grad_target_of(model.bias, "bias.grad"))
        for _ in range(2):
            model(torch.ones(2)).backward()
        model.zero_grad()
        model(torch.ones(2)).backward()
    assert [hit.headline.replace("found ", "").split()[2] for hit in seen.hits] == ["set", "written", "set"]


def test_a_watch_on_a_module_covers_its_buffers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with watching() as seen:
        watch(seen, get_engine().target_of(model[1], "norm"), "dtype == 'float32'")
        model.eval()(torch.randn(3, 2))
        assert not seen.hits
        model.train()(torch.randn(3, 2))
    assert [hit.headline.split()[0] for hit in seen.hits] == ["norm.running_mean"]


def test_a_lasting_name_binds_to_the_same_model_of_a_new_run_and_not_to_its_twin():
    def build():
        return nn.Sequential(nn.Linear(2, 7), nn.Linear(7, 1))

    with watching():
        student, teacher = build(), build()
        name = get_engine().target_of(teacher[1].weight, "w").lasting_name
    student, teacher = build(), build()
    with watching() as seen, torch.no_grad():
        watch(seen, get_engine().target_named(name))
        student(torch.ones(2))
        for value, layer in enumerate([*student, *teacher]):
            layer.weight.fill_(value)
    assert [hit.outputs[0].summary for hit in seen.hits] == ["f32[1,7] all 3"]


@pytest.mark.parametrize("value", [3, torch.empty(2, device="meta"), nn.ReLU()])
def test_what_cannot_be_watched_is_refused(value):
    with watching(), pytest.raises(ValueError, match="thing"):
        get_engine().target_of(value, "thing")


def test_a_fused_optimizer_does_not_write_gradients_that_it_only_reads():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(torch.ones(2)).sum().backward()
    with watching() as seen:
        watch(seen, get_engine().grad_target_of(model.bias, "bias.grad"))
        optimizer.step()
    assert seen.hits == []


def test_one_write_to_several_watches_is_one_hit_that_names_them_all():
    a, b = torch.ones(2), torch.ones(3)
    with watching("op == 'foreach_add'") as seen:
        watch(seen, get_engine().target_of(a, "a"))
        watch(seen, get_engine().target_of(b, "b"))
        torch._foreach_add_([a, b], 1)
    (hit,) = seen.hits
    assert len(hit.triggers) == 3
    assert hit.message.startswith("a was written") and "Also: b was written" in hit.message


def test_the_result_of_an_operation_in_place_is_not_shown_as_its_input():
    x = torch.ones(2)
    with watching("absmax > 10") as seen:
        x.mul_(100)
    (hit,) = seen.hits
    assert (hit.inputs[0].summary, hit.outputs[0].summary) == ("f32[2] overwritten in place", "f32[2] all 100")


@pytest.mark.parametrize("is_training", [False, True])
def test_a_hit_count_on_harm_counts_each_birth_once(is_training):
    counts = itertools.count(1)
    with watching() as seen:
        get_engine().add(seen.trigger("harm", accept=lambda hit: next(counts) >= 3))
        get_engine().sync_thread()
        if is_training:
            nn.Linear(2, 1)(torch.ones(2)).backward()
        for number in range(5):
            bad = torch.tensor(-1.0 - number).log()
            bad.item(), bad.item(), bad.tolist()
    (hit,) = seen.hits
    assert "log(-3)" in hit.message


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_can_be_watched_and_a_half_built_one_cannot():
    model = torch.jit.script(nn.Linear(2, 2))
    with watching() as seen:
        watch(seen, get_engine().target_of(model, "model"))
        model.bias.data.zero_()
        with pytest.raises(ValueError, match="no parameters"):
            get_engine().target_of(nn.Module.__new__(nn.Module), "self")
    assert len(seen.hits) == 1


ASSIGNMENTS = """
class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.scale = torch.ones(3)
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x  # buffer
        self.scale = self.scale * 2  # attribute
        return self.fc(x)

model, loose = Norm(), torch.zeros(3, requires_grad=True)
model(torch.ones(3)).sum().backward()
begin(globals())
for _ in range(2):
    model(torch.ones(3))
    p = model.fc.weight
    p.data = p.data - 0.1  # weight row
    p.data[0].add_(1)  # weight
    p.data = p.data.clone().t()  # weight row
    p.data[1].add_(1)  # weight row
    p.data[2].add_(1)  # weight
    p.grad = torch.ones(3, 3)  # grad
    loose.data = loose.data + 1  # loose
    loose.data += 1  # loose
    model.register_buffer("mean", torch.ones(3))  # buffer
    model.fc.bias = nn.Parameter(torch.ones(3))  # bias
"""


@pytest.mark.parametrize(
    ("expression", "mark"),
    [
        ("model.mean", "buffer"),
        ("model.mean[1:]", "buffer"),
        ("model.scale", "attribute"),
        ("model.fc.weight", "weight"),
        ("model.fc.weight[1]", "row"),
        ("model.fc.weight.data[1, ::2]", "row"),
        ("model.fc.weight.grad", "grad"),
        ("model.fc.weight.grad[0]", "grad"),
        ("model.fc.bias", "bias"),
        ("loose", "loose"),
        ("loose[2]", "loose"),
    ],
)
def test_an_assignment_stops_on_its_own_line_each_time(tmp_path, expression, mark):
    program = write(tmp_path, ASSIGNMENTS)
    with watching("harm") as seen:
        execute(program, begin=lambda names: watch(seen, get_engine().target_of(eval(expression, names), expression)))
    assert ([hit.at.line for hit in seen.hits], seen.notices) == (marked(program, mark) * 2, [])
    assert "__setattr__" not in vars(torch.Tensor)


def test_a_watch_on_a_row_follows_a_table_that_grows_and_ends_when_the_row_is_cut_off():
    table = nn.Embedding(4, 2)
    with watching() as seen:
        watch(seen, get_engine().target_of(table.weight[3], "weight[3]"))
        table.weight = nn.Parameter(torch.arange(12.0).view(6, 2).double())
        table.weight.data = torch.zeros(2, 2)
    assert [hit.outputs[0].value.tolist() for hit in seen.hits] == [[6, 7]]
    assert seen.notices[0].startswith("the watch on weight[3] has ended")


def test_a_watch_says_that_it_stayed_with_the_old_tensor_of_a_rebound_name():
    hidden = torch.zeros(2)
    with watching() as seen:
        watch(seen, get_engine().target_of(hidden, "hidden"))
        hidden = hidden + 1
        hidden += 1
    assert not seen.hits
    assert "stays with the old tensor" in seen.notices[0]


def test_no_gradient_is_read_to_find_a_target_while_the_program_runs(monkeypatch):
    """Another thread may be freeing it."""
    model, reads = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), []
    with watching("harm"):
        model(torch.ones(2)).sum().backward()
        monkeypatch.setattr(torch.nn.Parameter, "grad", property(reads.append), raising=False)
        for value in (model[1].bias, model[1].weight[0], torch.ones(2)[0]):
            assert get_engine().target_of(value, "some.thing", is_running=True).label == "some.thing"
        assert get_engine().grad_target_of(model[1].bias, "bias.grad") and not reads
        assert get_engine().target_of(torch.ones(2), "stopped") and reads
        monkeypatch.undo()
