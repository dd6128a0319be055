"""What docs/limits.md says that an older torch cannot show."""

import pytest
import torch


def skip_unless_saved_tensors_show():
    if not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch does not show what a graph has saved")
