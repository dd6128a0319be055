"""The forms of each fault that the corpus does not have. A name begins with its rule."""

import re

import pytest

from tests.rules.programs import first_and_second, program, warnings_of
from tests.support.older_torch import skip_unless_saved_tensors_show
from tests.support.programs import execute, marked, watching

FAULTS = {
    "gradients-not-zeroed for the second optimizer": """
        first, second = SGD(model[0].parameters(), 0.1), SGD(model[3].parameters(), 0.1)
        for _ in range(8):
            first.zero_grad()
            loss().backward()
            first.step()
            second.step()  # ORIGIN
        """,
    "gradients-not-zeroed in a closure": """
        optimizer = Adam(model.parameters())
        for _ in range(8):
            optimizer.step(lambda: loss().backward())  # ORIGIN
        """,
    "gradients-not-zeroed in a later phase": """
        fit(SGD(model.parameters(), 0.1), steps=60)
        optimizer = Adam(model.parameters())
        for _ in range(8):
            loss().backward()
            optimizer.step()  # ORIGIN
        """,
    "gradients-discarded by the whole model between two steps": """
        first, second = SGD(model[0].parameters(), 0.1), SGD(model[3].parameters(), 0.1)
        for _ in range(8):
            loss().backward()
            first.step()
            model.zero_grad()  # ORIGIN
            second.step()
        """,
    "clipping-misplaced before backward": """
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(8):
            optimizer.zero_grad()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # ORIGIN
            loss().backward()
            optimizer.step()
        """,
    "clipping-misplaced before unscaling": """
        optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for _ in range(8):
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            clip_grad_norm_(model.parameters(), 1.0)  # ORIGIN
            scaler.step(optimizer)
            scaler.update()
        """,
    "never-updated with no step": """
        optimizer = Adam(model.parameters())
        for _ in range(30):
            optimizer.zero_grad()
            loss().backward()  # ORIGIN
        """,
    "never-updated by an optimizer of frozen weights": """
        model[0].requires_grad_(False)
        fit(Adam(model[0].parameters()))  # ORIGIN
        """,
    "never-updated by the optimizer of another model": """
        optimizer = Adam(model.parameters())  # ORIGIN
        model = copy.deepcopy(model)
        fit(optimizer)
        """,
    **{
        f"never-updated when the model is {name}": f"""
            optimizer = Adam(model.parameters())  # ORIGIN
            for step in range({at} + 8):
                if step == {at}:
                    model = copy.deepcopy(model)
                {clearing}
                loss().backward()
                optimizer.step()
            """
        for name, at, clearing in [
            ("copied early", 5, "optimizer.zero_grad()"),
            ("copied late", 40, "optimizer.zero_grad()"),
            ("copied, and its old gradients stay", 40, "model.zero_grad()"),
            ("copied, and its old gradients are zeros", 40, "optimizer.zero_grad(set_to_none=False)"),
        ]
    },
    "never-updated when a copy is trained beside the original": """
        optimizer = Adam(model.parameters())  # ORIGIN
        fit(optimizer, steps=32)
        tuned = copy.deepcopy(model)
        fit(optimizer, lambda: F.cross_entropy(tuned(x), y), steps=12)
        """,
    "never-updated when one of two models is copied": """
        critic = nn.Linear(3, 1)
        first = Adam(critic.parameters())
        second = Adam(model.parameters())  # ORIGIN
        for step in range(48):
            model = copy.deepcopy(model) if step == 40 else model
            fit(first, lambda: critic(model(x).detach()).square().mean(), steps=1)
            fit(second, lambda: -critic(model(x)).mean(), steps=1)
        """,
    "never-updated when the head is replaced late": """
        optimizer = Adam(model.parameters())
        model[3] = nn.Linear(8, 3)  # ORIGIN
        fit(optimizer)
        """,
    "never-updated while the first optimizer rests": """
        first = Adam(model.parameters())
        fit(first)
        second = Adam(model.parameters())
        model[3] = nn.Linear(8, 3)  # ORIGIN
        fit(second)
        """,
    "never-updated in a plain dictionary": """
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(5, 8)
                self.heads = {"class": nn.Linear(8, 3)}  # ORIGIN
            def forward(self, x):
                return self.heads["class"](self.body(x))
        model = Heads()
        fit(Adam(model.parameters()))
        """,
    "never-updated when made in forward": """
        class Late(nn.Linear):
            def forward(self, x):
                return nn.Linear(8, 3)(super().forward(x))  # ORIGIN
        model = Late(5, 8)
        fit(Adam(model.parameters()))
        """,
    "update-lost in float16": """
        model = nn.LayerNorm(5, bias=False).half()
        optimizer = SGD(model.parameters(), 1e-5)
        for _ in range(25):
            optimizer.zero_grad()
            model(x.half()).float().square().mean().backward()
            optimizer.step()  # ORIGIN
        """,
    "learning-rate-stuck with the scheduler of an old optimizer": """
        scheduler = lr_scheduler.ExponentialLR(Adam(model.parameters()), 0.5)
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(8):
            fit(optimizer, steps=5)
            scheduler.step()  # ORIGIN
        """,
    "double-activation with a sigmoid": """
        model = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())
        def loss():
            scores = model(x)  # ORIGIN
            return nn.BCEWithLogitsLoss()(scores.squeeze(1), (y > 0).float())
        fit(Adam(model.parameters()), loss)
        """,
    "double-activation for some rows": """
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x).softmax(1)[y > 0], y[y > 0]))  # ORIGIN
        """,
    "double-activation in a policy": """
        def loss():
            chances = model(x).softmax(-1)  # ORIGIN
            return -torch.distributions.Categorical(logits=chances).log_prob(y).mean()
        fit(Adam(model.parameters()), loss)
        """,
    "double-activation in a later phase": """
        fit(Adam(model.parameters()), steps=60)
        fit(Adam(model.parameters()), lambda: F.cross_entropy(model(x).softmax(1), y))  # ORIGIN
        """,
    "double-activation for an optimizer that steps now and then": """
        other = mlp()
        often, seldom = Adam(model.parameters()), Adam(other.parameters())
        for _ in range(3):
            fit(often, lambda: loss() + 0 * other(x).sum(), steps=5)
            fit(seldom, lambda: F.cross_entropy(other(x).softmax(1), y), steps=1)  # ORIGIN
        """,
    "softmax-wrong-axis over one logit": """
        model = mlp(out=1)
        def loss():
            chances = model(x).softmax(1)  # ORIGIN
            return F.binary_cross_entropy(chances[:, 0], (y > 0).float())
        fit(Adam(model.parameters()), loss)
        """,
    "softmax-wrong-axis inside cross_entropy": """
        model = mlp(out=1)
        fit(Adam(model.parameters()), lambda: F.cross_entropy(model(x), torch.rand(12, 1)))  # ORIGIN
        """,
    "softmax-wrong-axis over time": """
        def loss():
            scores = model(x.view(3, 4, 5)).log_softmax(1)  # ORIGIN
            return F.nll_loss(scores.view(-1, 3), y)
        fit(Adam(model.parameters()), loss)
        """,
    **{
        f"loss-broadcast in {name}": f"""
            model = mlp(out=1)
            fit(Adam(model.parameters()), lambda: {call})  # ORIGIN
            """
        for name, call in {
            "mse_loss": "F.mse_loss(model(x), target)",
            "mse_loss with a column of targets": "nn.MSELoss()(model(x).squeeze(1), target[:, None])",
            "l1_loss": "F.l1_loss(model(x), target)",
            "huber_loss without a reduction": "F.huber_loss(model(x), target, reduction='none').mean()",
            "a root mean square": "(model(x) - target).square().mean().sqrt()",
        }.items()
    },
    **{
        f"loss-broadcast in a target {name}": f"""
            reward, old = torch.randn(12, 1), copy.deepcopy(model)
            def loss():
                with torch.no_grad():
                    best = old(x).max(1).values
                    goal = {goal}  # ORIGIN
                value = model(x).gather(1, y[:, None])
                return {error}
            fit(Adam(model.parameters()), loss)
            """
        for name, goal, error in [
            ("that is subtracted", "reward + 0.9 * best", "(value - goal).pow(2).mean()"),
            ("for smooth_l1_loss", "reward + 0.9 * best", "F.smooth_l1_loss(value, goal)"),
            ("for l1_loss", "reward + (reward > 0) * best", "F.l1_loss(value[:, 0], goal)"),
            ("with unsqueezed rewards", "target.unsqueeze(1) + 0.9 * best", "nn.MSELoss()(value, goal)"),
            ("that weights a policy", "best - reward", "-(value * (goal - goal.mean()) / goal.std()).mean()"),
        ]
    },
    "loss-broadcast in a target that is detached afterwards": """
        reward = torch.randn(12, 1)
        def loss():
            goal = reward + 0.9 * model(x + 1).max(1).values  # ORIGIN
            return F.huber_loss(model(x)[:, :1], goal.detach())
        fit(Adam(model.parameters()), loss)
        """,
    "samples-mixed by a view of the last states": """
        class Reader(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn, self.head = nn.GRU(1, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)
            def forward(self, x):
                last = self.rnn(x[..., None])[1]
                return self.head(last.view(len(x), -1))  # ORIGIN
        model = Reader()
        fit(Adam(model.parameters()))
        """,
    "samples-mixed by a view in place of a transpose": """
        class Reader(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.rnn = nn.Linear(1, 4), nn.GRU(4, 3)
            def forward(self, x):
                steps = self.embed(x[..., None]).view(5, len(x), 4)  # ORIGIN
                return self.rnn(steps)[0][-1]
        model = Reader()
        fit(Adam(model.parameters()))
        """,
    **{
        f"samples-mixed without batch_first in {name}": f"""
            class Reader(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.embed, self.mix, self.head = nn.Linear(1, 4), {layer}, nn.Linear(4, 3)
                def forward(self, x):
                    mixed = self.mix(self.embed(x[..., None])){part}  # ORIGIN
                    return self.head(mixed[:, -1])
            model = Reader()
            fit(Adam(model.parameters()))
            """
        for name, layer, part in [
            ("an LSTM", "nn.LSTM(4, 4)", "[0]"),
            ("a transformer", "nn.TransformerEncoderLayer(4, 2, 8)", ""),
        ]
    },
    **{
        f"graph-cut by {name}": f"""
            def loss():
                error = F.cross_entropy(model(x), y)
                return {expression}  # ORIGIN
            fit(Adam(model.parameters()), loss)
            """
        for name, expression in {
            "a new tensor": "torch.tensor(error, requires_grad=True)",
            "a number": "torch.tensor(error.item(), requires_grad=True)",
            "a list": "torch.tensor([error, error], requires_grad=True).mean()",
            "detach": "error.detach().requires_grad_()",
        }.items()
    },
    "graph-cut through data": """
        def loss():
            scores = model(x).data  # ORIGIN
            return F.cross_entropy(scores, y).requires_grad_()
        fit(Adam(model.parameters()), loss)
        """,
    "graph-cut in one part": """
        def loss():
            hidden = torch.tensor(model[:2](x))  # ORIGIN
            return F.cross_entropy(model[3](hidden), y)
        fit(Adam(model.parameters()), loss)
        """,
    **{
        f"graph-retained by {name}": f"""
            optimizer, total, kept = Adam(model.parameters()), 0, []
            for step in range(30):
                error = loss()
                optimizer.zero_grad()
                error.backward()
                optimizer.step()
                {statement}  # ORIGIN
            """
        for name, statement in {
            "a total": "total += error",
            "a total for each short epoch": "total = total + error if step % 16 else error",
            "a running mean": "total = 0.9 * total + 0.1 * error",
            "a list": "kept.append(error)",
            "a list of records": "kept.append({'step': step, 'loss': error})",
        }.items()
    },
    **{
        f"graph-retained in a validation by {name}": f"""
            optimizer = Adam(model.parameters())
            def validate():
                total, kept = 0, []
                for _ in range(35):
                    error = loss()
                    {statement}  # ORIGIN
                return {result}
            for _ in range({epochs}):
                model.train()
                fit(optimizer, steps=35)
                model.eval()
                score = validate()
            """
        for name, statement, result, epochs in [
            ("a total that is kept", "total += error", "total", 2),
            ("a total that is read", "total = total + error * len(x)", "total.item()", 1),
            ("a list", "kept.append(error)", "torch.stack(kept).mean().item()", 2),
        ]
    },
    "wrong-mode left in eval": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for _ in range(3):
            fit(optimizer, steps=20)
            model.eval()  # ORIGIN
            with torch.no_grad():
                loss()
        """,
    "wrong-mode left in eval by train(False)": """
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
        optimizer = Adam(model.parameters())
        for _ in range(3):
            fit(optimizer)
            model.train(False)  # ORIGIN
            with torch.no_grad():
                loss()
        """,
    **{
        f"wrong-mode left in eval by a validation with gradients, of {name}": f"""
            model = mlp(dropout=0.5)
            optimizer = Adam(model.parameters())
            for _ in range(2):
                fit(optimizer, steps={steps})
                model.eval()  # ORIGIN
                for _ in range({batches}):
                    loss().item()
            """
        for name, steps, batches in [("one batch", 5, 1), ("several batches", 40, 4)]
    },
    "wrong-mode in a late validation": """
        model = mlp(dropout=0.5)
        fit(Adam(model.parameters()), steps=60)
        with torch.inference_mode():
            scores = model(x)  # ORIGIN
        print((scores.argmax(1) == y).float().mean().item())
        """,
    "wrong-mode with the default of F.dropout": """
        class Noisy(nn.Linear):
            def forward(self, x):
                return super().forward(F.dropout(x))  # ORIGIN
        model = Noisy(5, 3)
        fit(Adam(model.parameters()), steps=60)
        with torch.no_grad():
            print(F.cross_entropy(model.eval()(x), y).item())
        """,
    "nothing-loaded under a prefix": """
        state = {f"module.{key}": value for key, value in mlp().state_dict().items()}
        model.load_state_dict(state, strict=False)  # ORIGIN
        model(x)
        """,
    "nothing-loaded once the optimizer has gone": """
        best = model.state_dict()
        fit(Adam(model.parameters()))
        model.load_state_dict(best)  # ORIGIN
        """,
    "batches-repeated without set_epoch": """
        from torch.utils.data import DataLoader, DistributedSampler
        rows = list(zip(x, y))
        loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, num_replicas=2, rank=0))
        optimizer = Adam(model.parameters())
        for _ in range(4):
            print(len(next(iter(loader))[0]))
            for inputs, labels in loader:  # ORIGIN
                fit(optimizer, lambda: F.cross_entropy(model(inputs), labels), steps=1)
        """,
}

#: The compiler's front end and autograd are real; only the generation of kernels is left out.
COMPILED = {
    "gradients-not-zeroed": """
        model, optimizer = compiled(model), Adam(model.parameters())
        for _ in range(8):
            loss().backward()
            optimizer.step()  # ORIGIN
        """,
    "never-updated": """
        optimizer = Adam(model.parameters())
        model[3] = nn.Linear(8, 3)  # ORIGIN
        model = compiled(model)
        fit(optimizer)
        """,
    "double-activation": """
        model = compiled(model.append(nn.Softmax(1)))
        fit(Adam(model.parameters()), lambda: F.cross_entropy(model(x), y))  # ORIGIN
        """,
    "double-activation into nll_loss": """
        model = compiled(model.append(nn.Softmax(1)))
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x), y))  # ORIGIN
        """,
    "softmax-wrong-axis": """
        model = compiled(model.append(nn.LogSoftmax(0)))
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x), y))  # ORIGIN
        """,
    "graph-cut between two models": """
        body, head = compiled(model[:2]), compiled(model[2:])
        def loss():
            hidden = torch.from_numpy(body(x).detach().numpy())  # ORIGIN
            return F.cross_entropy(head(hidden), y)
        fit(Adam(model.parameters()), loss)
        """,
    "loss-broadcast": """
        model = compiled(mlp(out=1))
        fit(Adam(model.parameters()), lambda: (model(x) - target).square().mean())  # ORIGIN
        """,
    "graph-cut": """
        model = compiled(model)
        def loss():
            error = F.cross_entropy(model(x), y)
            return torch.tensor(error.item(), requires_grad=True)  # ORIGIN
        fit(Adam(model.parameters()), loss)
        """,
    "graph-retained": """
        step, optimizer, total = compiled(loss), Adam(model.parameters()), 0
        for _ in range(25):
            error = step()
            fit(optimizer, lambda: error, steps=1)
            total += error  # ORIGIN
        """,
    "wrong-mode": """
        model = compiled(mlp(dropout=0.5))
        fit(Adam(model.parameters()), steps=40)
        with torch.no_grad():
            print(F.cross_entropy(model(x), y).item())  # ORIGIN
        """,
    "wrong-mode with the loss inside": """
        class Scored(nn.Sequential):
            def forward(self, x, labels):
                return {"loss": F.cross_entropy(super().forward(x), labels)}
        model = compiled(Scored(*mlp(dropout=0.5)))
        fit(Adam(model.parameters()), lambda: model(x, y)["loss"])
        with torch.no_grad():
            print(model(x, labels=y)["loss"].item())  # ORIGIN
        """,
    "nothing-loaded": """
        state = compiled(mlp()).state_dict()
        model.load_state_dict(state, strict=False)  # ORIGIN
        compiled(model)(x)
        """,
}

#: Each is certain only at the end, and goes on for 320 steps.
LONG_JOBS = {
    "never-updated": """
        optimizer = Adam(model.parameters())
        for _ in range(320):
            optimizer.zero_grad()
            loss().backward()
        """,
    "graph-cut": "fit(SGD(model.parameters(), 0.1), lambda: loss().detach().requires_grad_(), steps=320)",
    "learning-rate-stuck": "fit(SGD(model.parameters(), 0.0), steps=320)",
    "update-lost": """
        gain = nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
        fit(SGD([gain], 1e-4), lambda: (gain * x).mean(), steps=320)
        """,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@first_and_second
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.sampled(7)
def test_a_fault_gets_its_rule_on_its_line(name, before, tmp_path):
    path = program(tmp_path, FAULTS[name], before)
    found = [(each.rule, each.origin.line) for each in warnings_of(path)]
    assert found == [(name.split()[0], *marked(path))]


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.sampled(3)
def test_a_compiled_model_gets_the_rule_too(name, tmp_path):
    path = program(tmp_path, COMPILED[name])
    assert [(each.rule, each.origin.line) for each in warnings_of(path)] == [(name.split()[0], *marked(path))]


@pytest.mark.parametrize("rule", LONG_JOBS)
def test_a_long_job_does_not_wait_for_its_end(rule, tmp_path):
    with watching("harm", check="auto") as seen:
        execute(program(tmp_path, LONG_JOBS[rule]))
        assert [each.rule for each in seen.warnings] == [rule]


def test_a_kept_graph_s_growth_is_what_each_step_saved(tmp_path):
    skip_unless_saved_tensors_show()
    body = """
        optimizer, total = Adam(model.parameters()), 0
        for _ in range(25):
            error = loss()
            fit(optimizer, lambda: error, steps=1)
            total = total + (error + torch.zeros(250_000)).tanh().mean()
        """
    (warning,) = warnings_of(program(tmp_path, body))
    assert re.search(r"Each step adds \d+ autograd nodes and 1\.0 MB of saved tensors", warning.message)
