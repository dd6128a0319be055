"""A small character-level language model that trains well for a while, until its loss becomes NaN.

Its attention masks hold -inf in every step, on purpose. The fault is elsewhere.
"""

import torch
import torch.nn.functional as F
from torch import nn

TEXT = "a debugger should name the line that began the trouble and keep quiet about everything else. " * 27
PAD, WIDTH, HEADS, CONTEXT, BATCH = 0, 32, 4, 24, 8


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        rms = x.square().mean(-1, keepdim=True).sqrt()
        return self.gain * (x / rms)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, float("-inf"))
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = RMSNorm(), Attention(), RMSNorm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, WIDTH, padding_idx=PAD)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def main():
    torch.manual_seed(0)
    rows = torch.tensor(list(TEXT.encode())).split(CONTEXT + 1)
    batches = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).split(BATCH)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, batch in enumerate(batches * 2):
        logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 4 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
