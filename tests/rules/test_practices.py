"""Sound programs that look like a fault, beyond those of the corpus."""

import pytest

from tests.rules.programs import first_and_second, program, warnings_of

PRACTICES = {
    "gradients zeroed through data": """
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(8):
            loss().backward()
            optimizer.step()
            for each in model.parameters():
                each.grad.data.zero_()
        """,
    "gradients decayed by hand": """
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(8):
            loss().backward()
            optimizer.step()
            for each in model.parameters():
                each.grad.mul_(0.9)
        """,
    "an optimizer for each parameter, stepped in backward": """
        optimizers = {each: SGD([each], 0.1) for each in model.parameters()}
        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(step)
        for _ in range(30):
            loss().backward()
        """,
    "a line search": """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        def closure():
            optimizer.zero_grad()
            error = loss()
            error.backward()
            return error
        for _ in range(8):
            optimizer.step(closure)
        """,
    "a backward for each task, whose gradients are merged": """
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(40):
            flat = []
            for sign in (1, -0.5):
                optimizer.zero_grad()
                (sign * loss()).backward()
                flat.append([each.grad.clone() for each in model.parameters()])
            optimizer.zero_grad()
            for each, *parts in zip(model.parameters(), *flat):
                each.grad = sum(parts)
            optimizer.step()
        """,
    "a backward whose norm is logged": """
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(40):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            norm = model[0].weight.grad.norm().item()
            fit(optimizer, steps=1)
        """,
    "an attack in a later phase": """
        fit(SGD(model.parameters(), 0.1), steps=40)
        optimizer = Adam(model.parameters())
        for _ in range(12):
            moved = x.clone().requires_grad_()
            F.cross_entropy(model(moved), y).backward()
            moved = x + 0.1 * moved.grad.sign()
            fit(optimizer, lambda: F.cross_entropy(model(moved), y), steps=1)
        """,
    "an attack with an optimizer at hand": """
        optimizer = Adam(model.parameters())
        for _ in range(30):
            model.zero_grad()
            F.cross_entropy(model(x.clone().requires_grad_()), y).backward()
        """,
    "an input that is optimized through a model": """
        image = nn.Parameter(x.clone())
        fit(Adam([image]), lambda: F.cross_entropy(model(image), y), steps=30)
        """,
    "importance weights, with an optimizer at hand": """
        optimizer, squares = Adam(model.parameters()), 0
        for _ in range(30):
            optimizer.zero_grad()
            loss().backward()
            squares = squares + model[0].weight.grad ** 2
        """,
    "a layer that is shared through a plain list": """
        model.shortcuts = [model[0]]
        fit(Adam(model.parameters()))
        """,
    "a teacher that is hidden in a list": """
        model.teacher = [copy.deepcopy(model)]
        fit(Adam(model.parameters()), lambda: F.mse_loss(model(x), model.teacher[0](x + 1)))
        """,
    **{
        f"a late copy {name}": f"""
            optimizer = Adam(model.parameters())
            fit(optimizer, steps=32)
            twin = copy.deepcopy(model)
            pairs = list(zip(model.parameters(), twin.parameters()))
            for step in range(12):
                twin.zero_grad()
                F.cross_entropy(twin(x + step), y).backward()
                {then}
            """
        for name, then in {
            "whose gradients are handed over": "[setattr(a, 'grad', b.grad) for a, b in pairs]; optimizer.step()",
            "whose gradients are copied in": "[a.grad.data.copy_(b.grad) for a, b in pairs]; optimizer.step()",
            "whose gradients are the same each time": (
                "twin.zero_grad(); twin(x).sum().backward(); "
                "[setattr(a, 'grad', b.grad.clone()) for a, b in pairs]; optimizer.step()"
            ),
            "that is updated by hand": "[b.data.sub_(b.grad) for _, b in pairs]; optimizer.step()",
            "that is only studied": "twin[0].weight.grad.norm().item()",
            "that is studied while training goes on": "fit(optimizer, steps=1)",
            "that gives targets": "fit(optimizer, lambda: F.mse_loss(model(x), twin(x + 1)), steps=1)",
            "that gets an optimizer": "step or (own := Adam(twin.parameters())); own.step(); optimizer.step()",
        }.items()
    },
    **{
        f"an optimizer that rests beside {name}": f"""
            rival, moved = mlp(), x.clone().requires_grad_()
            optimizers = [Adam(model.parameters()), Adam(rival.parameters())]
            for step in range(44):
                fixed = copy.deepcopy(rival) if step <= 32 else fixed
                for each in optimizers:
                    each.zero_grad()
                (F.mse_loss(model(x), rival(x + 1)) if step < 32 else {error}).backward()
                for each in optimizers:
                    each.step()
            """
        for name, error in {
            "a snapshot of its model": "F.mse_loss(model(x), fixed(x + 1))",
            "an attack on a surrogate": "F.cross_entropy(fixed(moved), y)",
        }.items()
    },
    "a copy for each task": """
        optimizer = Adam(model.parameters())
        fit(optimizer, steps=32)
        for _ in range(12):
            twin = copy.deepcopy(model)
            F.cross_entropy(twin(x), y).backward()
            for own, other in zip(model.parameters(), twin.parameters()):
                own.grad = other.grad
            optimizer.step()
            optimizer.zero_grad()
        """,
    "a generator that rests while its critic meets a new fixed network": """
        critic, features = nn.Linear(3, 1), nn.Linear(5, 3)
        first, second = Adam(model.parameters()), Adam(critic.parameters())
        fit(first, steps=32)
        first.zero_grad()
        for _ in range(12):
            fit(second, lambda: critic(features(x)).square().mean(), steps=1)
            first.step()
        """,
    "a new head with its own optimizer": """
        body = Adam(model.parameters())
        model[3] = nn.Linear(8, 3)
        head = Adam(model[3].parameters())
        for _ in range(10):
            head.zero_grad()
            fit(body, steps=1)
            head.step()
        """,
    "a new model for each fold": """
        for _ in range(4):
            model = mlp(dropout=0.1)
            fit(Adam(model.parameters()), steps=12)
            with torch.no_grad():
                F.cross_entropy(model.eval()(x), y).item()
        """,
    "lazy layers": """
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
        fit(Adam(model.parameters()))
        """,
    "parametrized weights and sparse gradients": """
        nn.utils.parametrizations.weight_norm(model[0])
        table = nn.Embedding(3, 5, sparse=True)
        fit(SGD([*model.parameters(), *table.parameters()], 0.1), lambda: F.cross_entropy(model(table(y)), y))
        """,
    "a straight-through codebook that moves by averaging": """
        codes = nn.Embedding(4, 3)
        def loss():
            hidden = model(x)
            nearest = codes(torch.cdist(hidden, codes.weight).argmin(1))
            codes.weight.data.mul_(0.99)
            return F.cross_entropy(hidden + (nearest - hidden).detach(), y)
        fit(Adam([*model.parameters(), *codes.parameters()]), loss, steps=30)
        """,
    "a frozen teacher in the optimizer": """
        teacher = mlp()
        def loss():
            with torch.no_grad():
                labels = teacher(x).argmax(1)
            return F.cross_entropy(model(x), labels)
        fit(Adam([*model.parameters(), *teacher.parameters()]), loss)
        """,
    "a loss that is written by hand from probabilities": """
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x).softmax(1).clamp_min(1e-8).log(), y))
        """,
    "attention weights that are sharpened by a temperature": """
        fit(Adam(model.parameters()), lambda: F.cross_entropy(model(x).softmax(1) / 0.1, y))
        """,
    "classes on the last axis": """
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x.view(3, 4, 5)).log_softmax(2).mT, y.view(3, 4)))
        """,
    "pairs of predictions and targets": """
        model = mlp(out=1)
        fit(Adam(model.parameters()), lambda: (model(x) - target).abs().min(1).values.mean())
        """,
    **{
        f"pairs of data as {name}": f"""
            model, column = mlp(out={out}), torch.randn(12, 1)
            def loss():
                scores, pairs = model(x), column - target
                return {error}
            fit(Adam(model.parameters()), loss)
            """
        for name, out, error in [
            ("targets for pairs of predictions", 1, "F.mse_loss(scores - scores.T, pairs)"),
            ("targets for one prediction after the other", 1, "(pairs - scores + scores.T).square().mean()"),
            ("signs in a ranking loss", 1, "F.softplus(pairs.sign() * (scores - scores[:, 0])).mean()"),
            ("soft labels in a contrastive loss", 4, "F.cross_entropy(scores @ scores.T, (-pairs.abs()).softmax(1))"),
            ("a kernel", 1, "((-pairs.square()).exp() * (scores - column).square()).mean()"),
            ("a rational kernel", 1, "((scores - column).square() / (1 + pairs * pairs)).mean()"),
            ("weights for pairwise errors", 1, "(pairs * (scores - target)).square().mean()"),
            ("a bandwidth", 1, "F.mse_loss(scores, column) / pairs.abs().mean() + pairs.mean()"),
            ("risk sets", 1, "(((pairs <= 0) * scores[:, 0].exp()).sum(1).log1p() - scores[:, 0]).mean()"),
            ("a baseline from the other samples", 1, "((column - column[:, 0]) * scores).mean()"),
            ("a baseline from other draws", 1, "((x[:, 1][:, None] - target) * scores).mean()"),
            ("targets for as many quantiles as samples", 12, "F.smooth_l1_loss(scores, column + 0.9 * target)"),
            ("a kernel with a learnt width", 1, "-(-(pairs / scores.exp()).square()).exp().mean()"),
            ("a kernel with a learnt precision", 1, "-(-(pairs * scores).square()).exp().mean()"),
            ("costs in a transport dual", 1, "(column * target - scores).exp().mean() + scores.mean()"),
            ("counts of pairs", 1, "((column > 0).float() * (target < 0) * (scores - column).square()).mean()"),
            ("margins for one side after the other", 1, "(pairs * scores.T - pairs * scores).mean()"),
            ("draws for expanded predictions", 1, "F.smooth_l1_loss(scores.expand(12, 12), column + 0.9 * target)"),
            ("targets for pairs of quantiles", 12, "(pairs[:, None] - scores[..., None]).abs().mean()"),
        ]
    },
    "a batch as large as the number of outputs": """
        model = mlp(out=12)
        fit(Adam(model.parameters()), lambda: (model(x) - model(x).mean(1, keepdim=True) - target).square().mean())
        """,
    "a recurrent layer that is given time first": """
        class Reader(nn.GRU):
            def forward(self, x):
                return super().forward(x)[0][-1]
        model = Reader(1, 3)
        fit(Adam(model.parameters()), lambda: F.cross_entropy(model(x.T[..., None]), y))
        """,
    "a loss at each time step": """
        model = nn.GRU(1, 1)
        fit(Adam(model.parameters()), lambda: F.mse_loss(model(x.T[..., None])[0], x.T[..., None]))
        """,
    "one step in a long history": """
        optimizer, best, recent = Adam(model.parameters()), None, []
        for step in range(45):
            error = loss()
            fit(optimizer, lambda: error, steps=1)
            best, recent = best or error, [*recent[-4:], error]
        """,
    "a window of recent losses": """
        from collections import deque
        optimizer, recent = Adam(model.parameters()), deque(maxlen=20)
        for _ in range(25):
            recent.append(loss())
            fit(optimizer, lambda: recent[-1], steps=1)
        """,
    **{
        f"many calls in eval mode, {name}": f"""
            optimizer, other, cell = Adam(model.parameters()), nn.Linear(5, 1), nn.RNNCell(5, 5)
            def summed():
                return sum(loss() for _ in range(35))
            def unrolled(state=None):
                for _ in range(35):
                    state = cell(x, state)
                return state.sum().item()
            for _ in range(2):
                model.train()
                fit(optimizer, steps=3)
                model.eval(), cell.eval()
                {statement}
            """
        for name, statement in {
            "summed for one backward": "fit(optimizer, summed, steps=1)",
            "summed for a gradient": "torch.autograd.grad(summed(), model[0].bias)",
            "summed for a backward after other steps": (
                "total = summed(); fit(Adam(other.parameters()), lambda: other(x).mean()); total.backward()"
            ),
            "of which the first is used": "losses = [loss() for _ in range(40)]; losses[0].backward(); del losses",
            "of which the worst is used": "fit(optimizer, lambda: max([loss() + k for k in range(40)]), steps=1)",
            "of which the last few are kept": "__import__('collections').deque((loss() for _ in range(35)), 20)",
            "each read at once": "sum(loss().item() for _ in range(35))",
            "each detached": "sum(loss().detach() for _ in range(35))",
            "summed for each of several batches": "[summed().item() for _ in range(3)]",
            "of a cell that is unrolled": "unrolled()",
        }.items()
    },
    "noisy targets in train mode": """
        model = mlp(dropout=0.5)
        def loss():
            with torch.no_grad():
                guess = model(x + 0.1)
            return F.mse_loss(model(x), guess)
        fit(Adam(model.parameters()), loss)
        """,
    "a sum that waits for its backward while the calls renormalise their weights": """
        table = nn.Embedding(3, 3, max_norm=0.5).eval()
        total = sum(table(y).sum() for _ in range(35))
        table(y)
        fit(Adam(model.parameters()), steps=2)
        total.backward()
        """,
    "pseudo-labels and votes that are kept in NumPy": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        fit(optimizer)
        with torch.no_grad():
            votes = [[model(part.clone()).argmax(1).numpy() for part in x.split(2)] for _ in range(3)]
        labels = np.median(votes, axis=0).astype("int64").ravel()
        print((labels == y.numpy()).mean())
        fit(optimizer, lambda: F.cross_entropy(model(x), torch.from_numpy(labels)))
        """,
    "training accuracy from a second pass": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        def loss():
            with torch.no_grad():
                is_hard = model(x).argmax(1) != y
            return (F.cross_entropy(model(x), y, reduction="none") * (1 + is_hard)).mean()
        fit(optimizer, loss)
        """,
    "statistics of batch normalisation gathered afresh": """
        model = nn.Sequential(nn.BatchNorm1d(5), mlp(dropout=0.5))
        fit(Adam(model.parameters()))
        torch.optim.swa_utils.update_bn([x, x + 1], model)
        """,
    "eval for each action and train for each update": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for _ in range(8):
            model.eval()
            model(x).argmax(1).tolist()
            fit(optimizer, lambda: F.cross_entropy(model.train()(x), y), steps=1)
        """,
    "a last phase in eval mode": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for epoch in range(5):
            model.train(epoch < 2)
            fit(optimizer, lambda: loss() + loss())
        """,
    "a last phase in eval mode, with validation": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for epoch in range(5):
            model.train(epoch < 2)
            fit(optimizer)
            model.eval()
            with torch.no_grad():
                loss()
        """,
    **{
        f"a last phase in eval mode, {name}": f"""
            model = mlp(dropout=0.5)
            optimizer = Adam(model.parameters())
            fit(optimizer)
            def step():
                {body}
            for epoch in range(3):
                model.eval()
                fit(optimizer, step, steps={steps})
                {after}
            """
        for name, body, steps, after in [
            ("and a validation with gradients", "return loss()", 6, "loss().item()"),
            ("with a detached target", "goal = model(x + 1).detach(); return F.mse_loss(model(x), goal)", 6, ""),
            ("set in each step", "goal = model(x + 1).detach(); return F.mse_loss(model(x), goal)", 1, ""),
            ("with two losses", "first = loss(); loss().backward(); return first", 6, ""),
            ("with an attack", "torch.autograd.grad(loss(), model[0].bias); return loss()", 6, ""),
        ]
    },
    "a last phase in eval mode, whose rounds begin with a rollout": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        fit(optimizer)
        for _ in range(3):
            model.eval()
            old = model(x).log_softmax(1).detach()
            fit(optimizer, lambda: -((model(x).log_softmax(1) - old).exp() * target[:, None]).mean())
        """,
    "a mode that is chosen by the epoch, whose first loss is logged": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for epoch in range(5):
            model.train(epoch < 2)
            loss().item()
            fit(optimizer)
        """,
    "a validation with gradients, and train mode after it": """
        model = mlp(dropout=0.5)
        optimizer = Adam(model.parameters())
        for _ in range(4):
            model.train()
            fit(optimizer)
            model.eval()
            loss().item()
        """,
    "a compiled model that ends in log_softmax": """
        model = compiled(model.append(nn.LogSoftmax(1)))
        fit(Adam(model.parameters()), lambda: F.nll_loss(model(x), y) + loss())
        """,
    "pseudo-labels that are scored, and given to a compiled student": """
        class Student(nn.Linear):
            def forward(self, x, labels):
                return F.cross_entropy(super().forward(x), labels)
        model, student = mlp(dropout=0.5), compiled(Student(5, 3))
        fit(Adam(model.parameters()))
        def loss():
            with torch.no_grad():
                labels = model(x).argmax(1)
            print((labels == y).float().mean())
            return student(x, labels)
        fit(Adam(student.parameters()), loss)
        """,
    "a schedule that ends at zero": """
        optimizer = Adam(model.parameters())
        scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=45)
        for _ in range(50):
            fit(optimizer, steps=1)
            scheduler.step()
        """,
    "a state that is kept after the last step": """
        fit(Adam(model.parameters()))
        model.load_state_dict(model.state_dict())
        """,
    "a fixed order without shuffling": """
        from torch.utils.data import DataLoader, DistributedSampler
        rows = list(zip(x, y))
        loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, num_replicas=2, rank=0, shuffle=False))
        optimizer = Adam(model.parameters())
        for _ in range(4):
            for inputs, labels in loader:
                fit(optimizer, lambda: F.cross_entropy(model(inputs), labels), steps=1)
        """,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@first_and_second
@pytest.mark.parametrize("name", PRACTICES)
@pytest.mark.sampled(12)
def test_a_practice_gets_nothing(name, before, tmp_path):
    assert [each.message for each in warnings_of(program(tmp_path, PRACTICES[name], before))] == []
