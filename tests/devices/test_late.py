"""Late in a run a call runs without the mode, and the tests of all operations wait on the device."""

import textwrap

import pytest

from tests.devices.test_foreign_kernels import KERNELS
from tests.support.device import on_devices, run_on
from tests.support.programs import marked, write
from torch_dap import Trace

TRAIN = """
from accelerator import DEVICE, dirty_memory, synchronize
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.inner, self.head, self.middle = nn.Linear(4, 4), nn.Linear(4, 3), middle

    def forward(self, x, keep):
        return self.head(self.middle(self.inner(x).exp() * keep))

def train(middle=torch.relu, loss_of=lambda out, keep: out.square().mean(), bad=(3,), steps=4, after=lambda: True):
    model = Net(middle).to(DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.rand(2, 4).to(DEVICE)
    for step in range(steps):
        keep = torch.full((), float(step not in bad), device=DEVICE)
        optimizer.zero_grad()
        loss_of(model(x, keep), keep).backward()
        if after() and (after is not sound or nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()):
            optimizer.step()

def sound():
    return True
"""


def run_late(device, folder, body, *options):
    program = write(folder, TRAIN + textwrap.dedent(body))
    return program, run_on(device, folder, program, *options, late=True)


def assert_each_is_blamed(program, result):
    assert sorted({hit["origin"] and hit["origin"]["line"] for hit in result.hits}) == marked(program), result.stderr


@on_devices()
def test_a_fault_in_backward_is_blamed_on_its_forward_line(device, tmp_path):
    body = """
        def blocks(hidden, reentrant):
            for _ in range(3):
                hidden = checkpoint(lambda x: (x + 1).tanh(), hidden, use_reentrant=reentrant)
            return hidden

        def two_losses(out, keep):
            first, second = out.sum(), (out.exp() * keep).sqrt().sum()  # ORIGIN
            first.backward(retain_graph=True)
            return second

        train(lambda x: blocks(x.sqrt(), False))  # ORIGIN
        train(lambda x: blocks(x.sqrt(), True))  # ORIGIN
        train(lambda x: checkpoint(lambda y: y.sqrt(), x, use_reentrant=False))  # ORIGIN
        train(lambda x: checkpoint(lambda y: y.sqrt(), x, use_reentrant=True))  # ORIGIN
        train(loss_of=lambda out, keep: blocks((out.exp() * keep).sqrt(), False).sum())  # ORIGIN
        train(loss_of=two_losses)
        last = f"{DEVICE}:{torch.accelerator.device_count() - 1}"
        train(lambda x: x + x.to(last).sqrt().to(DEVICE))  # ORIGIN
        train(loss_of=lambda out, keep: out.sum() + (out.exp() * keep).to(last).sqrt().sum().to(DEVICE))  # ORIGIN
    """
    assert_each_is_blamed(*run_late(device, tmp_path, body, "--keep-going"))


@on_devices("fake")
def test_a_kernel_passes_on_an_origin_and_is_blamed_for_what_it_makes(device, tmp_path):
    body = """
        def before_a_kernel(x):
            bad = x / x  # ORIGIN
            return root(bad)

        def before_a_kernel_in_the_loss(out, keep):
            bad = out.abs() * keep / keep  # ORIGIN
            return root(bad).sum()

        train(before_a_kernel)
        train(loss_of=before_a_kernel_in_the_loss)
        train(lambda x: root(x - 1e-9))  # ORIGIN
        train(lambda x: root(x * 1))  # ORIGIN
        train(loss_of=lambda out, keep: root(out.exp() * (2 * keep - 1)).sum())  # ORIGIN
        train(loss_of=lambda out, keep: root(out.exp() * keep).sum())  # ORIGIN

        weight = nn.Parameter(torch.ones(2, device=DEVICE))
        fused = FusedStep([weight], {})
        for step in range(4):
            weight.grad = None
            (weight * (step < 3)).sum().backward()
            fused.step()  # ORIGIN
    """
    assert_each_is_blamed(*run_late(device, tmp_path, KERNELS + textwrap.dedent(body), "--keep-going"))


@on_devices("fake", "cuda")
def test_a_calls_late_copy_and_freed_memory_are_not_read(device, tmp_path):
    body = """
        class Offloading(nn.Linear):
            def forward(self, x):
                self.window.untyped_storage().resize_(self.window.nbytes)
                hidden = super().forward(x) * self.window.fill_(1)
                self.window.untyped_storage().resize_(0)
                with dirty_memory():
                    return (hidden / hidden.sum()).detach().to("cpu", non_blocking=True)  # ORIGIN

        model, x = Offloading(4, 4096, bias=False).to(DEVICE), torch.ones(4, device=DEVICE)
        model.window = torch.ones(4096, device=DEVICE)
        for scale in (1, 1, 1, 1, 0):
            shares = model(x * scale)
            synchronize()
            print(round(shares.sum().item() * scale) if scale else shares.sum().item())
    """
    program, result = run_late(device, tmp_path, body)
    assert_each_is_blamed(program, result)
    assert result.stdout.split()[:4] == ["1"] * 4 and len(result.hits) == 1


@on_devices()
def test_a_step_that_the_program_skips_is_a_warning_until_it_is_the_tenth(device, tmp_path):
    body = """
        train(lambda x: x / x.sum(), bad=(2, 3, 5), steps=8, after=sound)  # SKIPPED
        train(lambda x: x.sqrt(), bad=(2,), after=sound)  # SKIPPED
        train(lambda x: x / x.sum(), bad=range(2, 14), steps=15, after=sound)  # SKIPPED ORIGIN
    """
    program, result = run_late(device, tmp_path, body)
    assert_each_is_blamed(program, result)
    assert "skip 10 steps in a row" in result.hits[0]["message"]
    skipped = [each["origin"]["line"] for each in result.warnings if each["rule"] == "step-skipped"]
    assert skipped == marked(program, "SKIPPED")


OUT_OF_RANGE = {
    "index in a call": (
        "table = nn.Embedding(2, 4).to(DEVICE)\ntrain(lambda x: x + table(2 - (x[0, 0] > 0).long()))  # ORIGIN",
        "index 2 is out of range: the embedding has 2 rows, 0 to 1",
    ),
    "target between calls": (
        "train(loss_of=lambda out, keep: F.cross_entropy(out, (3 - keep).long().expand(2)))  # ORIGIN",
        "target 3 is out of range: there are 3 classes, 0 to 2",
    ),
    "subscript between calls": (
        "train(loss_of=lambda out, keep: out.gather(1, (3 - keep).long().expand(2, 1)).sum())  # ORIGIN",
        "index 3 is out of range: dimension 1 has size 3",
    ),
    "probability in a call": (
        "train(lambda x: x * F.binary_cross_entropy(1.5 - x.sign(), torch.ones_like(x)))  # ORIGIN",
        "input 1.5 at [0, 0], one of 8, is out of range: a probability lies between 0 and 1",
    ),
}


@on_devices("fake", "cuda")
@pytest.mark.parametrize("case", OUT_OF_RANGE)
def test_an_assert_is_told_with_its_line_and_value(device, case, tmp_path):
    body, sentence = OUT_OF_RANGE[case]
    program, result = run_late(device, tmp_path, body)
    assert result.status == 1 and "device-side assert triggered" in result.stderr, result.stderr
    help_text = result.stderr.partition("The assert failed earlier")[2]
    assert sentence in help_text and f"program.py:{marked(program)[0]}" in help_text, result.stderr


@on_devices("fake", "cuda")
@pytest.mark.parametrize(
    "call",
    [
        "train(lambda x: x * F.binary_cross_entropy(shares(x), torch.ones_like(x)))",
        "train(shares, lambda out, keep: F.binary_cross_entropy(out.sigmoid(), torch.ones_like(out)))",
    ],
    ids=["in a call", "between calls"],
)
def test_a_nan_that_would_fail_an_assert_keeps_its_origin(device, call, tmp_path):
    program, result = run_late(device, tmp_path, f"def shares(x):\n    return x / x.sum()  # ORIGIN\n{call}")
    assert_each_is_blamed(program, result)
    assert "made binary_cross_entropy fail a device-side assert" in result.hits[0]["message"]


@on_devices()
def test_a_recording_has_the_births_and_the_origins_address(device, tmp_path):
    body = """
        def middle(x):
            masked = (x - x).log().clamp(min=0)  # MASKED
            return masked.detach() + (x * 0).norm() + x.sqrt()  # ORIGIN

        train(middle)
    """
    program, result = run_late(device, tmp_path, body, "--steps", "31:", "--record", "trace")
    assert_each_is_blamed(program, result)
    trace = Trace(tmp_path / "trace")
    births = [each["origin"] for each in trace.check("new_inf or new_nan", step=35)]
    assert {each["line"] for each in births if each["phase"] == "forward"} == set(marked(program, "MASKED"))
    recorded = next(trace.hits())["origin"]
    assert result.hits[0]["rewound"] and recorded["address"] in [each["address"] for each in births]
    (event,) = (each for each in trace.operations(step=35) if each.address == recorded["address"])
    assert event.place.line == recorded["line"] and event.outputs[0].load().isinf().any()
    counts = [len(list(trace.operations(step=step))) for step in (33, 34)]
    assert counts[0] == counts[1] > 40 and all(each.address for each in trace.operations(step=34))


@on_devices("fake")
def test_tests_on_a_side_stream_are_joined_before_they_are_read(device, tmp_path):
    body = """
        import fake_device

        def prefetch():
            with torch.Stream(DEVICE):
                torch.ones(2, device=DEVICE).exp()
            return True

        for after in (lambda: True, prefetch):
            counts = []
            train(bad=(), steps=10, after=lambda: after() and not counts.append(fake_device.joins()))
            print(counts[-1] - counts[-5])
    """
    _, result = run_late(device, tmp_path, body)
    assert (result.status, result.stdout.split()) == (0, ["0", "4"]), result.stderr


@on_devices("fake", "cuda")
def test_a_step_that_would_hold_too_much_is_tested_in_parts(device, tmp_path):
    body = """
        from torch_dap.engine.rewind import pending
        pending._MOST_TESTS = 1

        train(lambda x: x.sqrt(), lambda out, keep: out.tanh().exp().square().mean())  # ORIGIN
        train(lambda x: x / x.sum(), lambda out, keep: out.tanh().exp().square().mean())  # ORIGIN
        train(loss_of=lambda out, keep: (out.tanh().exp() * keep).sqrt().tanh().exp().mean())  # ORIGIN
    """
    assert_each_is_blamed(*run_late(device, tmp_path, body, "--keep-going"))


@on_devices("fake", "cuda")
def test_dropout_that_cudnn_draws_is_never_run_again(device, tmp_path):
    body = """
        class Recurrent(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.RNN(4, 4, num_layers=2, dropout=0.5)

            def forward(self, x):
                return self.layers(x / x.sum())[0]  # ORIGIN

        if DEVICE == "fake":
            from torch_dap.engine.rewind import callees
            callees._is_on_cudnn = lambda module: True
        train(Recurrent())
    """
    program, result = run_late(device, tmp_path, body)
    assert_each_is_blamed(program, result)
    assert "because cuDNN draws" in result.stderr and not result.hits[0].get("rewound")


@on_devices()
def test_torch_still_knows_the_operators_that_are_seen_inside_calls(device, tmp_path):
    body = """
        class Lookup(nn.Embedding):
            def forward(self, x):
                return super().forward(x).sum(1)

        train(bad=())
        model, x = Lookup(9, 4), torch.randint(9, (3, 5))
        loss = lambda x: F.cross_entropy(model(x), x[:, 0] % 4)
        assert torch.compile(loss, dynamic=True, backend="eager", fullgraph=True)(x).item() == loss(x).item()
        assert torch.equal(torch.jit.script(nn.Embedding.from_pretrained(model.weight))(x), model.weight[x])
        assert torch.equal(torch.vmap(model.to(DEVICE))(x[None].to(DEVICE))[0], model(x.to(DEVICE)))
    """
    _, result = run_late(device, tmp_path, body)
    assert (result.status, result.hits) == (0, []), result.stderr


@on_devices()
def test_what_a_program_does_with_no_read_is_judged_as_if_it_had_been_seen(device, tmp_path):
    body = """
        def steps(loss_of, after):
            model = nn.Linear(4, 1).to(DEVICE)
            optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(2, 4).to(DEVICE)
            for step in range(8):
                optimizer.zero_grad()
                loss_of(model(x), torch.full((), float(step != 6), device=DEVICE)).backward()
                after(model, step)
                optimizer.step()

        def cleans(model, step):
            for each in model.parameters():
                each.grad.nan_to_num_(0, 0, 0)

        def guarded(out, keep):
            share = keep / keep
            return out.sum() * ((share > 0) & share.isfinite()) + torch.isclose(share, keep)

        def factorized(out, keep):
            matrix = torch.eye(2, device=DEVICE) * keep / keep  # ORIGIN
            return out.sum() * torch.linalg.cholesky(matrix).sum()

        steps(lambda out, keep: out.sum() * (keep / keep), cleans)  # SKIPPED
        steps(lambda out, keep: out.sum() * (keep / keep), lambda net, step: step == 6 and net.zero_grad())  # SKIPPED
        steps(lambda out, keep: out.masked_fill(keep == 0, math.inf).tanh().sum(), lambda *_: None)
        steps(guarded, lambda *_: None)
        steps(factorized, lambda *_: None)
    """
    program, result = run_late(device, tmp_path, body)
    assert_each_is_blamed(program, result)
    warned = [(each["rule"], each["origin"]["line"]) for each in result.warnings]
    assert warned == [("step-skipped", line) for line in marked(program, "SKIPPED")], result.stderr


@on_devices()
def test_what_leaves_no_nan_behind_is_judged_as_on_the_cpu(device, tmp_path):
    body = """
        torch.set_default_device(DEVICE)
        train(bad=())
        for _ in range(10):
            (torch.zeros(2) / 0 < 1).any().item()  # ORIGIN
        for _ in range(10):
            value = (torch.zeros(()) / 0).item()  # ORIGIN
            if value < 1:
                break
        (torch.zeros(2) / 0).sign()  # ORIGIN
        1 / torch.full((2,), 1e30).square().sum()  # COLLAPSES

        class Trusting(torch.optim.SGD):
            @torch.no_grad()
            def step(self):
                for each in self.param_groups[0]["params"]:
                    each -= each.grad / each.grad.norm()  # ORIGIN

        layer = nn.Linear(2, 1, bias=False)
        layer(torch.zeros(2)).backward()
        Trusting(layer.parameters()).step()
        layer = nn.Linear(2, 1)
        layer.weight.data.fill_(1e9)
        layer.half()  # ORIGIN
        torch.save(layer.state_dict(), io.BytesIO())
        """
    program, result = run_late(device, tmp_path, body, "--keep-going")
    assert_each_is_blamed(program, result)
    collapsed = [each["origin"]["line"] for each in result.warnings if each["rule"] == "inf-collapsed"]
    assert collapsed == marked(program, "COLLAPSES")


@on_devices()
def test_spoiled_running_statistics_are_found_although_the_loss_is_finite(device, tmp_path):
    body = """
        class Normalised(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(4)
            def forward(self, x):
                return self.norm(x + 1e25 * (x == 0) * torch.arange(2.0, device=x.device)[:, None])  # ORIGIN
        train(Normalised())
    """
    assert_each_is_blamed(*run_late(device, tmp_path, body))


@on_devices()
@pytest.mark.parametrize("tries", [1, 2], ids=["spilling helps", "it does not"])
def test_a_rerun_that_runs_out_of_memory_is_tried_again_with_spilling(device, tries, tmp_path):
    body = f"""
        import os

        class Wide(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(4, 1 << 17), nn.Linear(1 << 17, 4)

            def forward(self, x):
                with open("calls", "a") as calls:  # A rewind would put a variable back.
                    calls.write("" if x.any() else "x")
                if 1 < os.path.getsize("calls") <= 1 + {tries}:
                    raise torch.OutOfMemoryError("no room")
                return self.down(self.up(x.sqrt()))  # ORIGIN

        train(Wide(), bad=(7,), steps=8)
    """
    program, result = run_late(device, tmp_path, body)
    assert (tmp_path / "calls").read_text() == "xxx"
    if tries == 1:
        assert_each_is_blamed(program, result)
    else:
        assert "could not be run again, because it ran out of memory" in result.stderr
