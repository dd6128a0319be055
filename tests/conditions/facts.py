"""Facts for conditions, without an engine."""

import math

DEFAULTS = {
    **dict.fromkeys(("harm", "new_nan", "new_inf", "nan", "inf", "nonfinite"), False),
    **dict.fromkeys(("nan_count", "inf_count", "step", "rank"), 0),
    **dict.fromkeys(("min", "max", "absmax", "absmin", "mean", "std", "rms", "norm", "grad_norm", "change"), math.nan),
    **dict.fromkeys(("module", "param", "address"), None),
    "zeros": 0.0,
    "within": lambda low, high: 0.25,
    "shape": (2, 3),
    "ndim": 2,
    "numel": 6,
    "dtype": "float32",
    "device": "cpu",
    "op": "mm",
    "phase": "forward",
}


class Facts:
    """Remembers in `read` which words were asked for, in order."""

    def __init__(self, **values):
        self.values = DEFAULTS | values
        self.read = []

    def __getattr__(self, word):
        self.read.append(word)
        return self.values[word]
