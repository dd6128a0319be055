"""Writes torch_dap/conditions/aten_names.py from the installed torch: python -m tests.conditions.aten_names"""

import textwrap
from pathlib import Path

import torch

from torch_dap.conditions.ops import canonical

TEMPLATE = '''"""The canonical names of the ATen operations that reach a dispatch mode undecomposed, in torch {version}.

They serve only warnings and completions. Written by `python -m tests.conditions.aten_names`.
"""

_NAMES = """
{names}
"""
DISPATCHED = frozenset(_NAMES.split())
'''


def dispatched_names():
    return {
        canonical(name)
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    }


if __name__ == "__main__":
    names = textwrap.fill(" ".join(sorted(dispatched_names())), 120)
    version = ".".join(torch.__version__.split(".")[:2])
    target = Path(__file__).parents[2] / "torch_dap/conditions/aten_names.py"
    target.write_text(TEMPLATE.format(names=names, version=version))
