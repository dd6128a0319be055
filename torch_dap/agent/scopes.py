"""Hands the editor's scope settings to the engine."""

import dataclasses
import os

from ..conditions.scope import ScopeError, ScopeSettings
from ..engine.core import get_engine
from . import pydevd_internals
from .errors import UserError


def read(written: object) -> ScopeSettings:
    try:
        return ScopeSettings.from_json(written)
    except ScopeError as error:
        raise UserError(str(error)) from None


def apply(written: object) -> ScopeSettings:
    """Returns the settings with their roots absolute, and as the program's machine spells them."""
    settings = read(written)
    settings = dataclasses.replace(settings, roots=tuple(map(_on_this_machine, settings.roots)))
    get_engine().set_scope(settings)
    return settings


def _on_this_machine(root: str) -> str:
    # A Windows path is not absolute to a program on Linux.
    is_editors = os.path.isabs(root) or root[1:2] == ":"
    return os.path.abspath(pydevd_internals.to_program_path(root) if is_editors else root)
