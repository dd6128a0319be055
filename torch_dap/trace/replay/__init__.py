"""A trace as a debug session."""
