"""Kernels that write by address, as Triton's do, and kernels that leave padding. Host memory shows them as well."""

import textwrap

import pytest

from tests.support.programs import execute, hits_of, marked, watching, write

KERNELS = """
import ctypes

def kernel(function, out, *tensors):
    arrays = [np.frombuffer((ctypes.c_float * t.numel()).from_address(t.data_ptr()), "f4") for t in (out, *tensors)]
    with np.errstate(all="ignore"):
        arrays[0][:] = function(*arrays[1:])
    return out

class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return kernel(np.sqrt, torch.empty_like(x), x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return kernel(lambda g, x: g / 2 / np.sqrt(x), x, gradient.contiguous(), x)

class SummedLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        logs = kernel(np.log, torch.zeros_like(x), x)
        kernel(np.log, x, x)
        return logs.sum()

class InPlaceLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return kernel(np.log, x, x)

class FusedStep(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            kernel(lambda w, g: w - g / abs(g), weight, weight, weight.grad)

root = Root.apply
weight = nn.Parameter(torch.tensor([1.0, -1.0, 0.0]))
"""

FAULTS = {
    "passed on": ("bad = weight.sqrt()  # ORIGIN\n(root(bad) * 3).sum().backward()", "square root"),
    "made": ("bad = root(weight)  # ORIGIN\n(bad * 3).sum().backward()", "Root.apply made a NaN"),
    "made in backward": ("y = root(weight.abs())  # ORIGIN\ny.sum().backward()", "backward of Root"),
    "summed inside": ("loss = SummedLog.apply(weight * 1)  # ORIGIN\nloss.item()", "SummedLog.apply made a NaN"),
    "made in place": ("y = InPlaceLog.apply(weight * 1)  # ORIGIN\n(y * 2).sum().item()", "InPlaceLog.apply made"),
    "saved for backward": (
        "bad = weight.sqrt().detach() + weight  # ORIGIN\nroot(bad)[0].backward()",
        "square root",
    ),
    "passed on with no function": (
        "bad = weight.sqrt()  # ORIGIN\nprint((kernel(abs, torch.empty(3), bad) * 2).sum().item())",
        "square root",
    ),
    "made by an optimizer": (
        "(weight**2).sum().backward()\nFusedStep([weight], {}).step()  # ORIGIN",
        "inside FusedStep.step",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_passes_on_an_origin_and_is_blamed_for_what_it_makes(fault, tmp_path):
    body, cause = FAULTS[fault]
    program = write(tmp_path, KERNELS + body)
    (hit,) = hits_of(program)
    assert [hit.origin.line] == marked(program) and cause in hit.origin.cause, hit.message


def test_a_launch_outside_any_function_is_blamed_for_what_it_makes(tmp_path):
    program = write(tmp_path, KERNELS + "print((kernel(np.sqrt, torch.empty(3), weight) * 2).sum().item())")
    (hit,) = hits_of(program)
    assert "data_ptr" in program.read_text().splitlines()[hit.origin.line - 1] and "a kernel" in hit.origin.cause


def test_new_nan_holds_once_at_the_function(tmp_path):
    program = write(tmp_path, KERNELS + "bad = root(weight)  # ORIGIN\nroot(bad) * 2\nSummedLog.apply(bad)")
    (hit,) = hits_of(program, "new_nan")
    assert [hit.origin.line] == marked(program) and hit.origin.address is None


def test_memory_that_a_kernel_has_cleaned_is_clean(tmp_path):
    body = """
        class Clean(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return kernel(np.nan_to_num, x, x)

        print(Clean.apply(weight.sqrt()).argmax())
    """
    assert hits_of(write(tmp_path, KERNELS + textwrap.dedent(body))) == []


def test_an_overflow_in_a_kernels_backward_is_left_to_the_scaler(tmp_path):
    body = """
        weight = nn.Parameter(torch.tensor([1e-20]))
        optimizer, scaler = torch.optim.SGD([weight], 0.0), torch.amp.GradScaler("cpu", 2.0**97)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(root(weight * 1).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**97
    """
    assert hits_of(write(tmp_path, KERNELS + textwrap.dedent(body))) == []


def test_rows_past_the_last_group_are_no_birth(tmp_path):
    body = """
        def grouped(tokens, experts, offs, *_, **__):
            result = torch.full((len(tokens), experts.shape[2]), math.nan)
            result[: offs[0]] = tokens[: offs[0]] @ experts[0]
            return result

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_grouped_mm", grouped, "CPU")
            tokens, experts, offsets = torch.ones(4, 8), torch.ones(1, 8, 8), torch.tensor([3], dtype=torch.int32)
            result = torch._grouped_mm(tokens, experts, offsets)
            print((result * 2)[:3].sum().item())
            torch._grouped_mm(tokens * 1e30, experts * 1e30, offsets)  # ORIGIN
    """
    program = write(tmp_path, body)
    (hit,) = hits_of(program, "new_nan or new_inf", "harm")
    assert [hit.origin.line] == marked(program) and "Inf" in hit.origin.cause


def test_a_fused_optimizer_is_blamed_after_a_long_calm(tmp_path):
    body = """
weight = nn.Parameter(torch.ones(2))
fused = FusedStep([weight], {})
for step in range(52):
    weight.grad = None
    (weight * (step != 50)).sum().backward()
    fused.step()  # ORIGIN
"""
    path = write(tmp_path, KERNELS + body)
    with watching("harm", check="auto") as seen:
        execute(path)
    assert (seen.hits[0].step, [seen.hits[0].origin.line]) == (50, marked(path))
