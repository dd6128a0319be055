"""Past 60 nested calls of backward, autograd goes on in a thread of its own, as it always does on a GPU."""

import torch


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        ctx.depth = depth
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            leaf = torch.ones(1, requires_grad=True)
            inner = Nested.apply(leaf, ctx.depth - 1) if ctx.depth else leaf * 1000
            inner.backward(gradient)
        return gradient, None


seed = torch.full((1,), 7.0)
Nested.apply(torch.ones(1, requires_grad=True), 60).backward(seed)  # @backward
print("finished")  # @finished
