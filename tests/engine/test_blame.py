"""Faults beyond the corpus: each is blamed on its ORIGIN line, where it does HARM, in these words."""

import pytest

from tests.support.programs import execute, hits_of, marked, watching, write
from torch_dap.engine.checks.nonfinite import causes
from torch_dap.engine.core import get_engine

FAULTS = {
    "a computed Inf that becomes a NaN": (
        "exp overflowed float32",
        """
        big = torch.tensor([100.0]).exp()  # ORIGIN
        (big - big).item()  # HARM
        """,
    ),
    "an overflow beside a mask": (
        "exp overflowed",
        """
        scores = torch.tensor([[200.0, 1.0]]) + torch.tensor([[0.0, -math.inf]])
        weights = scores.exp()  # ORIGIN
        (weights / weights.sum()).tolist()  # HARM
        """,
    ),
    "an overflow beside a mask made by log(0)": (
        "overflowed",
        """
        mask = torch.ones(2, 2).tril().log()
        scores = torch.full((2, 2), 1e30) * 1e30  # ORIGIN
        print((scores + mask).softmax(-1))  # HARM
        """,
    ),
    "zero times a mask": (
        "0 × Inf",
        """
        keep = torch.tensor([1.0, 0.0])
        bias = (1 - keep) * float("-inf")  # ORIGIN
        bias.softmax(0).numpy()  # HARM
        """,
    ),
    "entropy of a zero probability": (
        "log of zero",
        """
        p = torch.tensor([0.0, 1.0], requires_grad=True)
        logs = p.log()  # ORIGIN
        (p * logs).sum().backward()  # HARM
        """,
    ),
    "the branch of where that was taken": (
        "square root of a negative number",
        """
        x = torch.tensor([-1.0, 2.0])
        unused = x.log()
        used = (x - 1).sqrt()  # ORIGIN
        torch.where(x > 0, unused, used).sum().item()  # HARM
        """,
    ),
    "the half of a storage that was used": (
        "sqrt",
        """
        left, right = torch.full((2, 4), -1.0).chunk(2, dim=1)
        left.log_()
        right.sqrt_()  # ORIGIN
        right.sum().item()  # HARM
        """,
    ),
    "a new NaN among missing values": (
        "log of a negative number: log(-2) at [1]",
        """
        data = torch.from_numpy(np.array([np.nan, -2.0, 3.0]))
        logs = data.log()  # ORIGIN
        logs[~data.isnan()].mean().item()  # HARM
        """,
    ),
    "a NaN that gets past the mask for an earlier one": (
        "square root",
        """
        count = torch.tensor([0.0, 2.0])
        mean = torch.tensor([0.0, -2.0]) / count
        root = mean.sqrt()  # ORIGIN
        root[count > 0].sum().item()  # HARM
        """,
    ),
    "the first of two that both arrive": (
        "also",
        """
        logs = torch.tensor([-1.0, 0.5]).log()  # ORIGIN
        logs.sqrt().sum().item()  # HARM
        """,
    ),
    "a NaN beside one that is ignored": (
        "square root",
        """
        mean = torch.tensor([0.0, -2.0]) / torch.tensor([0.0, 2.0])  # torch-dap: ignore
        root = mean.sqrt()  # ORIGIN
        root.sum().item()  # HARM
        """,
    ),
    "the piece of a stack that was used": (
        "square root",
        """
        unused = torch.tensor([-1.0]).log()
        used = torch.tensor([-1.0]).sqrt()  # ORIGIN
        torch.stack([unused, used], dim=1)[:, 1].item()  # HARM
        """,
    ),
    "a negative determinant": (
        "logdet",
        """
        volume = torch.logdet(-torch.eye(3))  # ORIGIN
        (1 - volume).item()  # HARM
        """,
    ),
    "an update through data": (
        "reached weight in an update",
        """
        model = nn.Linear(2, 1, bias=False)
        model(torch.zeros(2)).backward()
        direction = model.weight.grad / model.weight.grad.norm()  # ORIGIN
        model.weight.data -= direction  # HARM
        """,
    ),
    "an optimizer's hook": (
        "0/0",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        optimizer.register_step_pre_hook(lambda *_: [weight.grad.div_(weight.grad.norm()), None][1])  # ORIGIN
        for size in (1, 1, 1, 0):
            weight.grad = torch.ones(2) * size
            optimizer.step()  # HARM
        """,
    ),
    "a gradient taken by torch.func": (
        "in the backward of sqrt",
        """
        def inner(x):
            return x.sqrt().sum()  # ORIGIN
        torch.func.grad(inner)(torch.zeros(2, requires_grad=True)).tolist()  # HARM
        """,
    ),
    "a list of losses": (
        "log of a negative number",
        """
        losses = [(x * torch.ones(2)).log().mean() for x in (-1, 1)]  # ORIGIN
        average = torch.tensor(losses).mean()
        print(average)  # HARM
        """,
    ),
    "a deep copy": (
        "0/0",
        """
        ratio = torch.zeros(3) / torch.zeros(3)  # ORIGIN
        torch.save(copy.deepcopy(ratio), io.BytesIO())  # HARM
        """,
    ),
    "a checkpoint": (
        "was in the data",
        """
        stored = io.BytesIO()
        torch.save({"weight": torch.full((1, 2), math.nan), "bias": torch.zeros(1)}, stored)
        stored.seek(0)
        state = torch.load(stored)  # ORIGIN
        model = nn.Linear(2, 1)
        model.load_state_dict(state)
        model(torch.ones(2)).sum().backward()  # HARM
        """,
    ),
    "data through a model to a decision": (
        "was in the data",
        """
        rows = np.array([[1.0, np.nan]], dtype=np.float32)
        inputs = torch.tensor(rows)  # ORIGIN
        nn.Linear(2, 3)(inputs).argmax(1)  # HARM
        """,
    ),
    "a narrowing cast": (
        "overflowed float16",
        """
        small = torch.tensor([1e6]).half()  # ORIGIN
        small.float().tolist()  # HARM
        """,
    ),
    "a narrowing cast under inference_mode": (
        "overflowed float16",
        """
        with torch.inference_mode():
            small = torch.tensor([1e6]).to(torch.float16)  # ORIGIN
            small.reshape(1, 1).float().item()  # HARM
        """,
    ),
    "a number that float16 cannot hold": (
        "overflowed float16",
        """
        scores = torch.where(torch.zeros(2) > 0, torch.ones(2).half(), -1e9)  # ORIGIN
        scores.softmax(0).tolist()  # HARM
        """,
    ),
    "a wider bound that is written in place": (
        "overflowed float16",
        """
        floor = torch.ones(2).half().clamp_min_(torch.tensor([1e9, 1]))  # ORIGIN
        floor.tolist()  # HARM
        """,
    ),
    "a narrowing assignment": (
        "overflowed float16",
        """
        cache = torch.zeros(2, 2, dtype=torch.float16)
        cache[0] = torch.tensor([1e6, 1.0])  # ORIGIN
        cache.numpy()  # HARM
        """,
    ),
    "a result written to out": (
        "0/0",
        """
        result = torch.empty(2)
        torch.div(torch.zeros(2), torch.zeros(2), out=result)  # ORIGIN
        result.long()  # HARM
        """,
    ),
    "a sign": (
        "acos of a number outside [-1, 1]",
        """
        angle = torch.tensor([1.0000002]).acos()  # ORIGIN
        angle.sign()  # HARM
        """,
    ),
    "a maximum along a dimension": (
        "the variance of one element",
        """
        spread = torch.ones(3, 1).std(1)  # ORIGIN
        spread.max(0)  # HARM
        """,
    ),
    "the mean of nothing": (
        "the mean of no elements",
        """
        x = torch.ones(3, requires_grad=True)
        loss = x[x < 0].mean()  # ORIGIN
        f"{loss:.3f}"  # HARM
        """,
    ),
    "a complex number": (
        "div",
        """
        z = torch.zeros(2, dtype=torch.complex64)
        phase = z / z.abs()  # ORIGIN
        phase.real.tolist()  # HARM
        """,
    ),
    "a sparse tensor": (
        "sqrt",
        """
        root = (-torch.eye(2)).to_sparse().coalesce().sqrt()  # ORIGIN
        root.to_dense().tolist()  # HARM
        """,
    ),
    "a sparse tensor that may repeat an index": (
        "sqrt",
        """
        weights = (-torch.ones(2)).sqrt()  # ORIGIN
        edges = torch.sparse_coo_tensor([[0, 0], [1, 1]], weights, (2, 2), check_invariants=True)
        torch.sparse.mm(edges, torch.ones(2, 2)).tolist()  # HARM
        """,
    ),
    "an operation that raises on it": (
        "softmax of a row that is all -inf",
        """
        probabilities = torch.full((4,), -math.inf).softmax(0)  # ORIGIN
        try:
            torch.multinomial(probabilities, 1)  # HARM
        except RuntimeError:
            pass
        """,
    ),
    "linear algebra that raises on it": (
        "0/0",
        """
        covariance = torch.zeros(2, 2) / 0  # ORIGIN
        try:
            torch.linalg.cholesky(covariance)  # HARM
        except RuntimeError:
            pass
        """,
    ),
    "a distribution that checks its arguments": (
        "0/0",
        """
        centre = torch.zeros(2) / 0  # ORIGIN
        try:
            torch.distributions.Normal(centre, 1.0)  # HARM
        except ValueError:
            pass
        """,
    ),
    "running statistics": (
        "overflowed",
        """
        model = nn.Sequential(nn.BatchNorm1d(2))
        x = torch.tensor([[1.0, 99.0], [2.0, 0.0]]).exp()  # ORIGIN
        model(x)  # HARM
        """,
    ),
    "a buffer that is assigned": (
        "0/0",
        """
        class Tracked(nn.Linear):
            def forward(self, x):
                self.average = 0.9 * self.average + x.sum() / x.count_nonzero()  # ORIGIN
                return super().forward(x)
        model = Tracked(2, 1)
        model.register_buffer("average", torch.zeros(()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.zeros(2)).sum().backward()
        optimizer.step()  # HARM
        """,
    ),
    "an update by hand": (
        "0/0",
        """
        weight = nn.Parameter(torch.zeros(2))
        weight.square().sum().backward()
        with torch.no_grad():
            direction = weight.grad / weight.grad.norm()  # ORIGIN
            weight -= direction  # HARM
        """,
    ),
    "the optimizer's state": (
        "overflowed float32",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight])
        (weight * 1e30).sum().backward()
        optimizer.step()  # ORIGIN HARM
        """,
    ),
    "a gradient that grows too large for a later step": (
        "addcmul overflowed float32",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight])
        for size in (1, 1, 1, 1, 1e30):
            optimizer.zero_grad()
            (weight * size).sum().backward()
            optimizer.step()  # ORIGIN HARM
        """,
    ),
    "a learning rate that becomes a NaN": (
        "add(…, 5, NaN)",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        for rate in (1, 1, 1, 1, math.nan):
            optimizer.param_groups[0]["lr"] = rate
            weight.sum().backward()
            optimizer.step()  # ORIGIN HARM
        """,
    ),
    "a weight that an ordinary step pushes over the edge": (
        "inside SGD.step",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 100.0, weight_decay=100.0)
        for _ in range(12):
            weight.grad = torch.ones(2)
            optimizer.step()  # ORIGIN HARM
        """,
    ),
    "a fused optimizer": (
        "fused_adam",
        """
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight], eps=0, fused=True)
        (weight * 0).sum().backward()
        optimizer.step()  # ORIGIN HARM
        """,
    ),
    "an eps that half precision cannot hold": (
        "AdamW's eps, 1e-08, is 0 in float16",
        """
        table = nn.Embedding(10, 4).half()
        optimizer = torch.optim.AdamW(table.parameters())
        table(torch.tensor([1])).float().sum().backward()
        optimizer.step()  # ORIGIN HARM
        """,
    ),
    "a dataset's row": (
        "number 1 of the loader's pass, from 0; dataset index 3",
        """
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.from_numpy(np.float32([1, np.nan if index == 3 else 1]))  # ORIGIN
        for batch in torch.utils.data.DataLoader(Rows(), 2):
            nn.Linear(2, 2)(batch).argmax()  # HARM
        """,
    ),
    "a loss that is always skipped": (
        "0/0",
        """
        for _ in range(10):
            loss = torch.zeros(()) / 0  # ORIGIN
            if not torch.isfinite(loss):  # HARM
                continue
        """,
    ),
    "a loss that is always skipped, by way of item": (
        "0/0",
        """
        for _ in range(10):
            loss = torch.zeros(()) / 0  # ORIGIN
            if math.isnan(loss.item()):  # HARM
                continue
        """,
    ),
    "a loss on which the program gives up": (
        "0/0",
        """
        for _ in range(3):
            loss = torch.zeros(()) / 0  # ORIGIN
            if math.isnan(loss.item()):  # HARM
                break
        """,
    ),
    "the backward of an in-place operation on a view": (
        "in the backward of sqrt",
        """
        weight = nn.Parameter(torch.zeros(2, 2))
        hidden = weight * 2
        hidden[0].sqrt_()  # ORIGIN
        other = torch.ones(2) * 3
        (hidden * other).sum().backward()  # HARM
        """,
    ),
    "a gradient penalty": (
        "in the backward of sqrt",
        """
        critic = nn.Linear(2, 1)
        nn.init.zeros_(critic.weight)
        x = torch.ones(1, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        size = slope.square().sum().sqrt()  # ORIGIN
        (size - 1).square().backward()  # HARM
        """,
    ),
    "a graph made in another thread": (
        "in the backward of sqrt",
        """
        import threading
        weight, made = nn.Parameter(torch.zeros(2)), []
        thread = threading.Thread(target=lambda: made.append(weight.sqrt()))  # ORIGIN
        thread.start()
        thread.join()
        made[0].sum().backward()  # HARM
        """,
    ),
    "autograd's own thread": (
        "in the backward of sqrt",
        """
        weight = nn.Parameter(torch.zeros(2))
        root = weight.sqrt().sum()  # ORIGIN
        class Deeper(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, depth):
                ctx.depth = depth
                return x.clone()
            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    inner = Deeper.apply(torch.ones((), requires_grad=True), ctx.depth - 1) if ctx.depth else root
                inner.backward()
                return gradient, None
        Deeper.apply(torch.ones((), requires_grad=True), 62).backward()  # HARM
        """,
    ),
    "a closure": (
        "log of a negative number",
        """
        weight = nn.Parameter(torch.tensor([-1.0]))
        optimizer = torch.optim.LBFGS([weight], max_iter=1)
        def closure():
            loss = weight.log().sum()  # ORIGIN
            loss.backward()  # HARM
            return loss
        optimizer.step(closure)
        """,
    ),
    "a pole under GradScaler": (
        "in the backward of sqrt",
        """
        weight = nn.Parameter(torch.zeros(2))
        scaler = torch.amp.GradScaler("cpu")
        loss = weight.sqrt().sum()  # ORIGIN
        scaler.scale(loss).backward()  # HARM
        """,
    ),
    "a forward overflow under GradScaler": (
        "overflowed float16",
        """
        model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
        nn.init.constant_(model.weight, 1000)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.full((1, 2), 1000.0)).float().sum()  # ORIGIN
        scaler.scale(loss).backward()  # HARM
        """,
    ),
    "a GradScaler that never recovers": (
        "skip 17 steps in a row",
        """
        weight = nn.Parameter(torch.tensor([1e-7], dtype=torch.float32))
        optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu")
        for _ in range(20):
            optimizer.zero_grad()
            loss = weight.half().log().float().sum()  # ORIGIN
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()  # HARM
        """,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("words", "body"), FAULTS.values(), ids=FAULTS)
@pytest.mark.sampled(12)
def test_a_fault_is_blamed_on_its_line_where_it_does_harm(tmp_path, words, body):
    path = write(tmp_path, body)
    hit, *_ = hits_of(path)
    assert [hit.origin.line, hit.at.line] == marked(path) + marked(path, "HARM"), hit.message
    assert words in hit.message


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("expression", "phase"), [("(x - 9).log()", "forward"), ("(x * 0).sqrt()", "backward")])
def test_activation_checkpointing_keeps_the_line_and_the_module(tmp_path, reentrant, expression, phase):
    path = write(
        tmp_path,
        f"""
        from torch.utils.checkpoint import checkpoint
        class Faulty(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                return {expression}  # ORIGIN
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(2, 2)), nn.Sequential(Faulty(2, 2))])
            def forward(self, x):
                for block in self.blocks:
                    x = checkpoint(block, x, use_reentrant={reentrant})
                return x
        model = Model()
        model(torch.ones(2, requires_grad=True)).sum().backward()
        """,
    )
    (hit,) = hits_of(path)
    assert ([hit.origin.line], hit.origin.module, hit.origin.phase) == (marked(path), "blocks.1.0", phase)


@pytest.mark.parametrize("test", ["assert not x.isnan().any()", "if not torch.isfinite(x).all(): raise ValueError"])
def test_an_exception_just_after_a_test_is_harm(tmp_path, test):
    path = write(tmp_path, f"x = torch.zeros(2) / 0  # ORIGIN\n{test}  # HARM\n")
    with watching("harm"):
        with pytest.raises((AssertionError, ValueError)) as raised:
            execute(path)
        hit = get_engine().harm_of_uncaught(raised.value)
    assert [hit.origin.line, hit.at.line] == marked(path) + marked(path, "HARM")
    assert raised.typename in hit.headline


def test_an_unrelated_exception_after_a_test_is_not_harm(tmp_path):
    path = write(tmp_path, "x = torch.zeros(2) / 0\nx[x.isnan()] = 0\n{}['key']\n")
    with watching("harm"):
        with pytest.raises(KeyError) as raised:
            execute(path)
        assert get_engine().harm_of_uncaught(raised.value) is None


def test_harm_speaks_once_for_each_origin_line(tmp_path):
    path = write(
        tmp_path,
        """
        for _ in range(3):
            (torch.zeros(1) / 0).item()  # ORIGIN
            torch.tensor(-1.0).sqrt().item()  # ORIGIN
        """,
    )
    assert [hit.origin.line for hit in hits_of(path)] == marked(path)


def test_the_origin_keeps_its_operands_though_they_have_changed_since(tmp_path):
    path = write(tmp_path, "x = torch.tensor([1.0, -2.0])\ny = x.log()\nx.zero_()\ny.tolist()\n")
    (hit,) = hits_of(path)
    assert hit.origin.inputs[0].value.tolist() == [1.0, -2.0]
    assert (hit.nan_count, hit.first_indices) == (1, ((1,),))


def test_an_assertion_on_a_number_that_was_read_is_harm(tmp_path):
    path = write(tmp_path, "x = torch.zeros(()).log()  # ORIGIN\nassert math.isfinite(x.item())\n")
    with watching("harm"):
        with pytest.raises(AssertionError) as raised:
            execute(path)
        assert [get_engine().harm_of_uncaught(raised.value).origin.line] == marked(path)


def test_a_fault_in_the_wording_leaves_the_blame_as_it_is(tmp_path, monkeypatch):
    faults = []
    monkeypatch.setattr(get_engine(), "fault", lambda error, *_: faults.append(error))
    monkeypatch.setattr(causes, "_reason", lambda *_: 1 / 0)
    path = write(tmp_path, "x = torch.zeros(2) / 0  # ORIGIN\n(x + 1).argmax()\n")
    (hit,) = hits_of(path)
    assert ([hit.origin.line], hit.origin.cause) == (marked(path), "div made a NaN")
    assert [type(each) for each in faults] == [ZeroDivisionError]


def test_a_report_escapes_the_control_characters_in_names_and_source(tmp_path):
    body = """
        class Root(nn.Module):
            def forward(self, x):
                return x.sqrt()  # \x1b[2J \x9b2J \u202e
        model = nn.Sequential()
        model.add_module("a\\x9b\\r\\x07", Root())
        model(-torch.ones(2)).argmax()
        """
    (hit,) = hits_of(write(tmp_path, body))
    assert hit.message.replace("\n", "").isprintable()
    assert r"\x1b[2J \x9b2J \u202e" in hit.message and r"a\x9b\r\x07" in hit.message
