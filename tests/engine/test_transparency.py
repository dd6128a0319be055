"""Whatever runs without the engine runs with it, to the same result."""

import sys
from collections import Counter

import pytest
import torch

from tests.support.programs import execute, hits_of, marked, watching, write
from torch_dap.engine.ops import finite

PROGRAMS = {
    "cond": """
        weight = torch.randn(3, requires_grad=True)
        y = torch.cond(torch.tensor(True), lambda x: (x * weight).sin(), lambda x: (x * weight).cos(), (torch.ones(3),))
        y.sum().backward()
        result = torch.cat([y, weight.grad])
        """,
    "a module that is given by keyword": """
        result = nn.Module.__call__(self=nn.Linear(2, 2), input=torch.ones(2))
        """,
    "a write to a nested tensor": """
        result = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).mul_(2).to_padded_tensor(0)
        """,
    "flex_attention": """
        from torch.nn.attention.flex_attention import flex_attention
        q, bias = torch.randn(1, 1, 16, 16), torch.randn(16)
        result = flex_attention(q, q, q, lambda score, b, h, i, j: torch.where(i >= j, score + bias[j], -math.inf))
        """,
    "jit.trace": """
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Softmax(-1))
        traced = torch.jit.trace(model, torch.randn(2, 3))
        assert "aten::sum" not in str(traced.inlined_graph)
        result = traced(torch.ones(5, 3))
        """,
    "jit.trace with numbers": """
        def scaled(x):
            return (1 - x * 2.0 + 3) / 2.0 + x.detach() // 2 + (x * 1j).imag
        traced = torch.jit.trace(scaled, torch.ones(3))
        assert "value={2}" in str(traced.graph)
        class Scaled(nn.Module):
            def forward(self, x):
                return x * 0.1 / x.shape[0] ** 0.5
        frozen = torch.jit.freeze(torch.jit.trace(Scaled().eval(), torch.ones(3)))
        x = torch.rand(3, requires_grad=True)
        for _ in range(3):
            frozen(traced(x)).sum().backward()
        result = torch.cat([frozen(traced(x)), x.grad])
        """,
    "jit.script": """
        result = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.ReLU()))(torch.ones(3))
        """,
    "export": """
        model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(-1))
        results = []
        for strict in (False, True):
            exported = torch.export.export(model, (torch.randn(2, 3),), strict=strict).run_decompositions()
            assert "sum" not in str(exported.graph)
            results.append(exported.module()(torch.ones(2, 3)))
        result = torch.cat(results)
        """,
    "make_fx": """
        from torch.fx.experimental.proxy_tensor import make_fx
        graph = make_fx(lambda x: x.exp() + 1)(torch.ones(2))
        result = torch.tensor(len(graph.graph.nodes))
        """,
    "torch.func": """
        from torch.func import functionalize, grad, hessian, jacfwd, vmap
        f = lambda x: (x + torch.tensor([0, 0, -math.inf])).softmax(0)[0] * x.norm()
        x = torch.randn(4, 3)
        parts = [vmap(grad(f))(x), jacfwd(f)(x[0]), hessian(f)(x[0]), functionalize(lambda x: x.clone().add_(1))(x)]
        vmap(lambda x: print(x.log()) or x)(torch.zeros(2, 2))
        result = torch.cat([part.flatten() for part in parts])
        """,
    "the program's own dispatch modes": """
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch.utils.flop_counter import FlopCounterMode
        class Counting(TorchDispatchMode):
            count = 0
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                self.count += 1
                return func(*args, **(kwargs or {}))
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        with FlopCounterMode(display=False) as flops, Counting() as counting:
            (model(torch.ones(2, 4)) + torch.ones(2, 4).tril().log()).softmax(1).square().sum().backward()
            optimizer.step()
        result = torch.tensor([flops.get_total_flops(), counting.count])
        """,
    "the program's own function mode": """
        class Counting(torch.overrides.TorchFunctionMode):
            count = 0
            def __torch_function__(self, func, types, args=(), kwargs=None):
                self.count += 1
                return func(*args, **(kwargs or {}))
        x = torch.ones(2, requires_grad=True)
        with Counting() as counting:
            (x * 2).exp().sum().backward()
            torch.zeros(2).log().tolist()
        result = torch.tensor(counting.count)
        """,
    "a subclass": """
        class Tagged(torch.Tensor):
            calls = 0
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                cls.calls += 1
                return super().__torch_function__(func, types, args, kwargs)
        x = torch.zeros(2).as_subclass(Tagged).log().exp().add_(1)
        assert type(x) is Tagged
        result = torch.tensor([Tagged.calls, *x.tolist()])
        """,
    "fake tensors": """
        from torch._subclasses import FakeTensorMode
        with FakeTensorMode():
            model = nn.Linear(3, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            y = model(torch.ones(4, 3))
            y.sum().backward()
            optimizer.step()
        result = torch.tensor((y + y).shape)
        """,
    "a padded encoder": """
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
        with torch.no_grad():
            result = encoder(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 0, 0]]).bool())
        """,
    "dropout and recurrence": """
        model = nn.LSTM(3, 4, 2, dropout=0.5)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.randn(5, 2, 3))[0].sum().backward()
            optimizer.step()
        result = torch.cat([model.weight_hh_l1.flatten(), torch.rand(1)])
        """,
    "conversion by swapping": """
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model = nn.Linear(2, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            result = model.double().weight
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        """,
    "the versions that autograd checks": """
        weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
        for weight, options in zip(weights, [{}, {"foreach": True}, {"fused": True}]):
            weight.sum().backward()
            torch.optim.Adam([weight], **options).step()
        result = torch.tensor([weight._version for weight in weights])
        """,
    "complex linear algebra": """
        a = torch.randn(3, 2, dtype=torch.complex64)
        result = torch.cat([torch.linalg.pinv(a), torch.linalg.lstsq(a, a @ a.mH, driver="gelsd").solution])
        """,
    "a custom operator": """
        @torch.library.custom_op("torch_dap_tests::halve", mutates_args=("x",))
        def halve(x: torch.Tensor) -> None:
            x.div_(2)
        result = torch.ones(2)
        halve(result)
        """,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize(
    "conditions", [["harm"], ["harm", "absmax < 0", "grad_norm < 0", "change < 0"]], ids=["harm", "all"]
)
@pytest.mark.sampled(11)
def test_the_result_is_the_same(tmp_path, body, conditions):
    path = write(tmp_path, body)
    torch.compiler.reset()
    with watching(*conditions) as seen:
        watched = execute(path)["result"]
    torch.compiler.reset()
    assert torch.equal(watched, execute(path)["result"])
    assert seen.hits == []


COMPILED = """
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward
    @torch.compile(backend=backend, fullgraph=True)
    def compiled(x):
        return x.log() + 1  # ORIGIN
    """


def test_compiled_code_is_watched_eagerly_and_compiles_afterwards(tmp_path):
    path = write(tmp_path, COMPILED)
    program = execute(path)
    with watching("harm") as seen:
        program["compiled"](-torch.ones(2)).tolist()
    assert [hit.origin.line for hit in seen.hits] == marked(path)
    assert not program["graphs"] and "runs eagerly" in seen.notices[0]
    program["compiled"](torch.ones(2))
    assert len(program["graphs"]) == 1


def test_checking_steps_leaves_compilation_on(tmp_path):
    training = """
    weight = nn.Parameter(torch.tensor([1.0]))
    optimizer = torch.optim.SGD([weight], 0.6)
    @torch.compile(backend=backend)
    def train():
        optimizer.zero_grad()
        compiled(weight).sum().backward()  # HARM
        optimizer.step()
    for _ in range(3):
        train()
    """
    path = write(tmp_path, COMPILED + training)
    torch.compiler.reset()
    with watching("harm", check="step") as seen:
        program = execute(path)
    (hit,) = seen.hits
    assert ([hit.at.line], hit.origin, hit.rerun_steps) == (marked(path, "HARM"), None, "2:3")
    assert program["graphs"] and not seen.notices


def test_what_a_higher_order_operator_hides_is_said(tmp_path):
    path = write(tmp_path, "torch.cond(torch.tensor(True), torch.log, torch.exp, (-torch.ones(2),)).tolist()  # ORIGIN")
    with watching("harm") as seen:
        execute(path)
    assert [hit.origin.line for hit in seen.hits] == marked(path)
    assert any("inside cond go unwatched" in text for text in seen.notices)


def test_a_mode_pushed_inside_inference_mode_sees_what_follows_it():
    leaving = torch.inference_mode()
    leaving.__enter__()
    with watching("new_nan") as seen:
        leaving.__exit__(None, None, None)
        torch.tensor(-1.0).log()
    assert len(seen.hits) == 1
    assert (torch.ones(1) + 1).item() == 2


def test_a_fault_of_ours_is_reported_and_the_program_goes_on(tmp_path, monkeypatch):
    from torch_dap.engine.checks.nonfinite import causes

    monkeypatch.setattr(causes, "explain", lambda *_: 1 / 0)
    with watching("harm") as seen:
        assert execute(write(tmp_path, "result = torch.tensor(-1.0).log()"))["result"].isnan()
        faults = [seen.notices.pop() for _ in range(len(seen.notices))]
    assert "ZeroDivisionError" in faults[0] and "your program goes on" in faults[0]


@pytest.mark.parametrize("check", ["op", "step"])
def test_the_host_is_read_at_most_once_for_each_operation_or_harm_point(check):
    """On an accelerator each read waits for the device."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(4))
    optimizer = torch.optim.RMSprop(model.parameters(), foreach=True)
    reads = Counter()

    def train():
        (model(torch.randn(4, 4)) + torch.full((4, 4), -torch.inf).triu(1)).softmax(1).square().sum().backward()
        optimizer.step()

    def count(frame, event, function):
        is_batch = event == "call" and frame.f_code is finite.read.__code__  # On a device it reads all at once.
        is_single = event == "c_call" and function.__name__ in ("item", "tolist")
        is_single = is_single and "torch_dap" in frame.f_code.co_filename
        if (is_batch and frame.f_locals["scalars"]) or is_single:
            while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
                frame = frame.f_back
            reads[frame or "harm points"] += 1

    with watching("harm", check=check):
        train()
        sys.setprofile(count)
        try:
            train()
        finally:
            sys.setprofile(None)
    assert reads.pop("harm points") <= 3
    assert set(reads.values()) == ({1} if check == "op" else set())


def test_no_tensor_or_graph_is_kept_alive(tmp_path):
    body = """
        import gc, weakref
        gc.disable()
        try:
            model = nn.Linear(2, 2)
            hidden = model(torch.ones(2)).masked_fill(torch.tensor([True, False]), -math.inf) + torch.zeros(2).log()
            hidden.exp().sum().backward()
            references = [*map(weakref.ref, (model, hidden.untyped_storage(), model.weight.untyped_storage()))]
            del model, hidden
            assert [reference() for reference in references] == [None] * 3
        finally:
            gc.enable()
        """
    assert hits_of(write(tmp_path, body), "harm", "absmax < 0", "grad_norm < 0") == []


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.ReLU()
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x):
        return self.inner(x) * self.scale


BUILT_INSIDE = {
    "a container": lambda x: torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())(x),
    "a loss": lambda x: torch.nn.MSELoss()(x, x + 1),
    "eval": lambda x: torch.nn.Dropout().eval()(x),
    "train, with a buffer": lambda x: Scaled().train()(x),
}


@pytest.mark.parametrize("case", BUILT_INSIDE)
def test_a_compiled_function_can_build_and_call_a_module(case):
    function, x = BUILT_INSIDE[case], torch.ones(2)
    torch.compiler.reset()  # Dynamo is then imported before we wrap anything, and so traces our wrappers.
    with watching("harm", check="auto"):
        assert torch.compile(function, fullgraph=True, backend="eager")(x).equal(function(x))


def test_a_custom_function_compiles_whole_under_any_name():
    with watching("harm", check="auto"):

        class Double(torch.autograd.Function):
            forward, backward = staticmethod(lambda _, x: x * 2), staticmethod(lambda _, gradient: gradient * 2)

        double, x = Double.apply, torch.ones(2, requires_grad=True)
        torch.compile(lambda x: double(Double.apply(x)), fullgraph=True, backend="eager")(x).sum().backward()
    assert x.grad.tolist() == [4, 4]
