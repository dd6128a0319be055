"""The agent's one kind of expected failure."""


class UserError(Exception):
    """Bad input. Its text, one sentence, is what the user sees."""
