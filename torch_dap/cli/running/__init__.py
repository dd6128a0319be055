"""The parts of `torch-dap run`."""
