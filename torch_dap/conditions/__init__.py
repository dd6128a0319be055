"""The condition language: one parser and one table of words for the editor, the command line, Python and traces."""

from .assistance import Completion, complete, help_text
from .condition import Condition, parse
from .errors import ConditionError, nearest
from .words import PRESETS, WORDS, Cost, Event, Word

__all__ = [
    "PRESETS",
    "WORDS",
    "Completion",
    "Condition",
    "ConditionError",
    "Cost",
    "Event",
    "Word",
    "complete",
    "help_text",
    "nearest",
    "parse",
]
