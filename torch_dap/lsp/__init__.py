"""The language server. It never imports torch and never runs the user's code."""
