"""Healthy programs beyond the corpus. Each makes a NaN or an Inf, or comes close, and none may raise an alarm."""

import pytest

from tests.support.programs import execute, hits_of, watching, write

HEALTHY = {
    "a printed mask": "print(torch.ones(3, 3).tril().log(), nn.Transformer.generate_square_subsequent_mask(3))",
    "a printed placeholder": "print(torch.full((2,), math.nan), torch.tensor([math.inf]).tolist())",
    "printed missing values": "print(torch.from_numpy(np.array([np.nan, 1.0])))",
    "a threshold on missing values": "(torch.from_numpy(np.array([np.nan, 1.0])) * 2) > 0",
    "a guarded division": "a = torch.zeros(3); torch.where(a != 0, 1 / a, a).tolist()",
    "a masked division": "r = torch.zeros(3) / torch.zeros(3); r[r != r] = 0; r.tolist(); r.argmax()",
    "a filtered division": "r = torch.tensor([0.0, 1.0]) / torch.tensor([0.0, 1.0]); r[~r.isnan()].mean().item()",
    "the finite part of a tensor": "r = torch.tensor([-1.0, 1.0]).log(); r[1].item(); print(r[1:])",
    "the nan reductions": """
        r = torch.tensor([-1.0, 1.0, 2.0]).log()
        print(r.nanmean(), r.nansum(), r.nanmedian(), r.nanquantile(0.5), torch.fmax(r, torch.zeros(3)))
        """,
    "closeness": "r = torch.tensor([-1.0, 1.0]).log(); assert torch.allclose(r, r, equal_nan=True)",
    "a deep copy that is then cleaned": "copy.deepcopy(torch.zeros(2) / 0).nan_to_num().tolist()",
    "a mean in NumPy that leaves them out": "np.nanmean((torch.tensor([0.0, 1.0]) / torch.tensor([0.0, 1.0])).numpy())",
    "a comparison beside a test": "depth = torch.zeros(2) / 0; print((depth > 0) & torch.isfinite(depth))",
    "a singular matrix that the program expects": """
        try:
            torch.linalg.inv(torch.zeros(2, 2))
        except torch.linalg.LinAlgError:
            pass
        """,
    "a determinant that is positive": "torch.logdet(torch.eye(3)).item()",
    "a clamped log": "torch.zeros(2).log().clamp(min=-100).tolist()",
    "a log-likelihood of zero": "torch.zeros(()).log().item()",
    "an Inf that collapses": "(1 / (1 + torch.tensor([1000.0]).exp())).tolist()",
    "a sum that overflows in float16": "print(torch.full((100,), 60000.0, dtype=torch.float16).relu() * 1)",
    "a sum that overflows in float32": "(torch.full((100,), 3e38) * 1).max().item()",
    "two minimum masks added": """
        low = torch.finfo(torch.float32).min
        x = torch.randn(2, 2, requires_grad=True)
        mask = torch.tensor([[0, low], [0, 0]])
        (x + mask + mask).softmax(-1).sum().backward()
        """,
    "top-k of masked logits": """
        logits = torch.randn(8).masked_fill(torch.arange(8) > 3, -math.inf) / 0.7
        print(logits.topk(2), logits.sort(), logits.argmax(), logits.log_softmax(0), logits < 0)
        torch.multinomial(logits.softmax(0), 1)
        """,
    "masked actions": """
        logits = torch.randn(4, requires_grad=True)
        policy = torch.distributions.Categorical(logits=logits.masked_fill(torch.arange(4) > 1, -math.inf))
        (policy.log_prob(policy.sample()) + policy.entropy()).backward()
        """,
    "the nearest neighbour but oneself": """
        distances = torch.cdist(*[torch.randn(5, 2)] * 2) + torch.eye(5).masked_fill(torch.eye(5).bool(), math.inf)
        print(distances.min(1))
        """,
    "a norm of infinite order": "x = torch.randn(3, requires_grad=True); x.norm(math.inf).backward(); print(x.grad)",
    "attention with padding": """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        padding = torch.tensor([[False, False, True]])
        layer(torch.randn(1, 3, 8), src_key_padding_mask=padding).sum().backward()
        with torch.no_grad():
            print(layer.eval()(torch.randn(1, 3, 8), src_key_padding_mask=padding))
        """,
    "attention with a row that is all masked": """
        q = torch.randn(1, 1, 2, 4, requires_grad=True)
        mask = torch.tensor([[True, True], [False, False]])
        F.scaled_dot_product_attention(q, q, q, attn_mask=mask).sum().backward()
        """,
    "memory that once held a NaN": """
        for _ in range(20):
            torch.full((64,), -1.0).log()
            buffer = torch.empty(64)
            buffer[:8] = 1
            print(buffer, buffer.clone().numpy())
        """,
    "a cache that is filled bit by bit": """
        torch.use_deterministic_algorithms(True)
        try:
            cache = torch.empty(4, 2)
            for position in range(3):
                cache.index_copy_(0, torch.tensor([position]), torch.randn(1, 2))
                (cache[: position + 1] @ torch.ones(2)).argmax().item()
        finally:
            torch.use_deterministic_algorithms(False)
        """,
    "a loss that is skipped now and then": """
        weight = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([weight], 0.01)
        for step in range(60):
            loss = weight * torch.tensor(float(step % 5 == 0)) / torch.tensor(float(step % 5 == 0))
            if torch.isnan(loss) or not torch.isfinite(loss):
                print("skipping", loss.item())
                continue
            loss.backward()
            optimizer.step()
        """,
    "a loss that is skipped nine times": """
        for _ in range(9):
            value = (torch.zeros(()) / 0).item()
            if not math.isfinite(value):
                continue
        """,
    "the logged norm of gradients that GradScaler rejects": """
        model = nn.Linear(4, 1)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 2.0**30)
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(4, 4)).square().float().mean().half()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            scaler.step(optimizer)
            scaler.update()
        assert 1 < scaler.get_scale() < 2.0**20
        """,
    "a hook that cleans the gradient": """
        weight = nn.Parameter(torch.zeros(2))
        weight.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        weight.sqrt().sum().backward()
        """,
    "a backward from masked scores": """
        x = torch.randn(2, requires_grad=True)
        x.masked_fill(torch.tensor([True, False]), -math.inf).backward(torch.ones(2))
        """,
    "a mask among the buffers and frozen parameters": """
        model = nn.Linear(2, 2)
        model.register_buffer("best", torch.tensor(math.inf))
        model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        optimizer = torch.optim.Adam(model.parameters())
        (model(torch.ones(2)) + model.mask).softmax(0)[0].backward()
        optimizer.step()
        torch.save(model.state_dict(), io.BytesIO())
        """,
    "a shape error beside a mask": """
        try:
            torch.full((2, 2), -math.inf) + torch.ones(3)
        except RuntimeError:
            pass
        """,
    "meta and lazy modules": """
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
            model(torch.ones(2)).sum().backward()
        model.to_empty(device="cpu")
        print(nn.LazyLinear(2)(torch.ones(3)))
        """,
    "sparse gradients": """
        table = nn.Embedding(5, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
        (table(torch.tensor([1, 1])) + torch.tensor([0, -math.inf])).softmax(1)[:, 0].sum().backward()
        optimizer.step()
        """,
    "a line that is ignored": """
        ratio = torch.zeros(2) / 0  # torch-dap: ignore
        print((ratio + 1).argmax(), ratio)
        """,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program_raises_no_alarm(tmp_path, body):
    assert [hit.message for hit in hits_of(write(tmp_path, body))] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_conditions_on_every_event_cope_with_it(tmp_path, body):
    never = ["absmax < 0", "new_nan and step < 0", "grad_norm < 0", "change < 0", "shape == (7, 7, 7)"]
    with watching(*never) as seen:
        execute(write(tmp_path, body))
    assert (seen.hits, seen.notices) == ([], [])


NOTHING_NEW = {
    "literals": """
        torch.full((2,), math.nan), torch.tensor(math.inf), torch.ones(2).masked_fill(torch.ones(2) > 0, -math.inf)
        """,
    "what is inherited": "torch.tensor([math.nan]) + 1; torch.tensor([math.inf]) * 2",
    "formulas that mask their own": """
        x = torch.zeros(3, 4, requires_grad=True)
        (x.norm(dim=1).sum() + x.std(dim=1).sum() + x.pow(0).sum()).backward()
        """,
    "the work space of CTC": """
        F.ctc_loss(torch.randn(6, 1, 4, requires_grad=True).log_softmax(2), torch.tensor([[1, 2]]), [6], [2]).backward()
        """,
}


@pytest.mark.parametrize("body", NOTHING_NEW.values(), ids=NOTHING_NEW)
def test_new_nan_and_new_inf_ignore(tmp_path, body):
    assert [hit.message for hit in hits_of(write(tmp_path, body), "new_nan", "new_inf")] == []


def test_uninitialised_memory_has_no_values_to_test(tmp_path):
    body = """
        torch.use_deterministic_algorithms(True)
        try:
            table = torch.empty(4, 2)
            table[0] = 1
            table[torch.tensor([1])] = 2.0
            torch.empty(3).to(torch.float64).view(3, 1)
            nn.Linear(2, 2), torch.empty(2, dtype=torch.int64).zero_()
        finally:
            torch.use_deterministic_algorithms(False)
        """
    assert [hit.message for hit in hits_of(write(tmp_path, body), "nonfinite or absmax > 100")] == []
