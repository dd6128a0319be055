import torch

torch.manual_seed(0)
field = torch.zeros(4096, 4096)
field[3001, 77] = float("nan")
scores = torch.randn(2, 3, 6, 6) + torch.full((6, 6), float("-inf")).triu(1)
photos = torch.zeros(2, 3, 32, 48)
photos[:, 0] = 1
named = {"<img src=x onerror=alert(1)>": torch.ones(2)}
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=0.01)


def loss_at(step):
    margin = weight * (2.5 - step)  # @margin
    logs = margin.log()  # @origin
    return logs.mean()


for step in range(6):
    optimizer.zero_grad()
    loss = loss_at(step)  # @loss
    loss.backward()  # @harm
    optimizer.step()  # @update
