"""Record a run, read it back, question it and replay it. docs/trace-format.md describes what is on disk."""
