"""Settings for property tests: seeded and quick, unless TORCH_DAP_FUZZ=N asks for N examples of each."""

import os

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, max_examples=int(os.environ.get("TORCH_DAP_FUZZ", "200")))
