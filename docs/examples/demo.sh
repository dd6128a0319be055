#!/usr/bin/env bash
# Installs torch-dap into .venv, and has it find the line that begins the NaN in train.py.
set -euo pipefail
cd "$(dirname "$0")/../.."
bash .ci/environment

status=0
.venv/bin/torch-dap run docs/examples/train.py || status=$?
# Status 3 is a hit, which here is success.
exit $((status == 3 ? 0 : status))
