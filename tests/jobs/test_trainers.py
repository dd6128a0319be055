"""Inside other people's training loops: a healthy run is quiet and unchanged, and a fault is placed."""

import pytest
import torch

from tests.support.programs import execute, marked, watching, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FAULT = """
    class Gate(nn.Module):
        calls = 0
        def forward(self, x):
            self.calls += 1
            floor = -1e3 if FAULTY and self.calls > AFTER else 1.0
            return x / (x.float().square() + floor).sqrt().to(x.dtype)  # ORIGIN
    """
GPT = """
    import transformers
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=1)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.h[1].mlp.act = Gate()
    """
MLP = """
    model = nn.Sequential(nn.Linear(4, 8), Gate(), nn.Linear(8, 1))
    """
LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), Gate(), nn.Linear(8, 1))
        def training_step(self, batch, index):
            return self.net(batch).square().mean()
        def validation_step(self, batch, index):
            self.log("score", self.net(batch).mean())
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    task, rows = Task(), torch.utils.data.DataLoader(torch.randn(16, 4), 4)
    result = task.net[0].weight
    settings = dict(
        accelerator="cpu", default_root_dir=FOLDER, gradient_clip_val=1, logger=False, enable_progress_bar=False
    )
    """

JOBS = {
    "Trainer": (
        GPT
        + """
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 32, (16, 8))]
    settings = transformers.TrainingArguments(
        FOLDER, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=AFTER // 2 + 2,
        logging_steps=1, eval_strategy="steps", eval_steps=AFTER // 4 + 2, save_steps=AFTER // 2 + 2,
        report_to=[], use_cpu=True, disable_tqdm=True,
    )
    transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:2]).train()
    result = model.lm_head.weight
    """,
        "transformer.h.1.mlp.act",
    ),
    "generate": (
        GPT
        + """
    prompt, settings = torch.tensor([[5, 9]]), dict(max_new_tokens=5, min_new_tokens=5, pad_token_id=0)
    result = torch.hstack([
        model.eval().generate(prompt, **settings),
        model.generate(prompt, num_beams=2, no_repeat_ngram_size=2, **settings),
        *([] if FAULTY else [model.generate(prompt, do_sample=True, top_p=0.8, top_k=5, **settings)]),
    ])
    """,
        "transformer.h.1.mlp.act",
    ),
    "Lightning": (
        LIGHTNING
        + """
    callbacks = [EarlyStopping("score", patience=AFTER), ModelCheckpoint(monitor="score")]
    trainer = lightning.Trainer(max_epochs=AFTER // 8 + 2, callbacks=callbacks, num_sanity_val_steps=1, **settings)
    trainer.fit(task, rows, rows)
    """,
        "net.1",
    ),
    "Lightning, in training_step": (
        LIGHTNING
        + """
    lightning.Trainer(max_steps=AFTER + 2, enable_checkpointing=False, **settings).fit(task, rows)
    """,
        "net.1",
    ),
    "autocast, GradScaler and accumulation": (
        MLP
        + """
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**22)
    for batch in range(24):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.randn(4, 4)).float().square().mean()
        scaler.scale(loss / 2).backward()
        if batch % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**22
    result = model[0].weight
    """,
        "1",
    ),
    "activation checkpointing": (
        GPT
        + """
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    for ids in torch.randint(2, 32, (3, 2, 8)):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    result = model.lm_head.weight
    """,
        "transformer.h.1.mlp.act",
    ),
    "inference_mode throughout": (
        MLP
        + """
    with torch.inference_mode():
        result = torch.tensor([model(torch.randn(3, 4)).softmax(0).argmax().item() for _ in range(4)])
    """,
        "1",
    ),
}
#: The calls before the fault. Under "auto" it comes after the steps that are watched in full.
AFTER = {"op": 2, "auto": 72}
LATE_JOBS = ("Trainer", "Lightning", "Lightning, in training_step")
CASES = [*((job, "op") for job in JOBS), *((job, "auto") for job in LATE_JOBS)]


@pytest.mark.parametrize(("job", "check"), CASES)
@pytest.mark.sampled(2)
def test_a_healthy_run_is_quiet_and_unchanged(tmp_path, job, check):
    path = write(tmp_path, FAULT + JOBS[job][0])
    with watching("harm", check=check) as seen:
        watched = execute(path, FAULTY=False, AFTER=AFTER[check], FOLDER=str(tmp_path / "a"))["result"]
    assert [hit.message for hit in seen.hits] == []
    assert torch.equal(watched, execute(path, FAULTY=False, AFTER=AFTER[check], FOLDER=str(tmp_path / "b"))["result"])


@pytest.mark.parametrize(("job", "check"), CASES)
@pytest.mark.sampled(4)
def test_a_planted_fault_is_blamed_on_its_line_and_module(tmp_path, job, check):
    body, module = JOBS[job]
    path = write(tmp_path, FAULT + body)
    with watching("harm", check=check) as seen:
        execute(path, FAULTY=True, AFTER=AFTER[check], FOLDER=str(tmp_path / "out"))
    origin = seen.hits[0].origin
    assert (origin.file, [origin.line], origin.module, origin.op) == (str(path), marked(path), module, "sqrt")
    assert seen.hits[0].rewound is (check == "auto")
