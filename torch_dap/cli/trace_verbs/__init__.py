"""The verbs of `torch-dap trace`."""
