"""The DAP proxy between an editor and debugpy. It forwards by default, and never imports torch."""
