"""The debuggee's side of View Tensor. The values stay here; the editor gets only what fits on its screen."""
