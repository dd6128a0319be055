"""Diagnostics, completion and hover for conditions."""

import re
from typing import Any

from lsprotocol import types

from ..conditions import PRESETS, WORDS, ConditionError, complete, parse
from . import guard_calls, launch_files
from .documents import Document
from .literals import Literal

_WORD_OR_STRING = re.compile(r"""'[^']*'|"[^"]*"|\.?\w+""")


def diagnostics(document: Document) -> list[types.Diagnostic]:
    found = []
    for literal in _conditions_in(document):
        start, end = 0, len(literal.text)
        try:
            messages, severity = parse(literal.text).warnings, types.DiagnosticSeverity.Warning
        except ConditionError as error:
            messages, severity = (error.reason,), types.DiagnosticSeverity.Error
            start = error.column - 1
            if word := _WORD_OR_STRING.match(literal.text, start):
                end = word.end()
        place = document.range_of(literal.offsets[start], literal.offsets[end])
        found += [types.Diagnostic(place, message, severity, source="torch-dap") for message in messages]
    return found


def completions(document: Document, position: types.Position) -> list[types.CompletionItem]:
    if not (cursor := _cursor(document, position)):
        return []
    literal, index = cursor
    return [
        types.CompletionItem(
            offer.label,
            kind=types.CompletionItemKind.Keyword,
            documentation=types.MarkupContent(types.MarkupKind.Markdown, offer.detail),
            text_edit=types.TextEdit(
                document.range_of(literal.offsets[offer.start], literal.offsets[index]),
                offer.label.replace("'", '"') if literal.quote == "'" else offer.label,
            ),
            filter_text=offer.label.strip("'"),
        )
        for offer in complete(literal.text, index)
    ]


def hover(document: Document, position: types.Position) -> types.Hover | None:
    if not (cursor := _cursor(document, position)):
        return None
    literal, index = cursor
    for found in _WORD_OR_STRING.finditer(literal.text):
        if found.start() <= index <= found.end() and (word := WORDS.get(found[0].lower())):
            text = f"**{word.name}**: {word.meaning}\n\nExample: `{word.example}`"
            place = document.range_of(literal.offsets[found.start()], literal.offsets[found.end()])
            return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), place)
    return None


def check_for_gutter(text: str) -> dict[str, Any]:
    try:
        condition = parse(text)
    except ConditionError as error:
        return {"error": f"column {error.column}: {error.reason}", "column": error.column, "warnings": []}
    if condition.event != "operation":
        reason = f"'{condition.event}' does not belong to a line; put it in breakOn, or use .break in the console"
        return {"error": reason, "column": text.lower().find(condition.event) + 1, "warnings": []}
    return {"error": None, "column": None, "warnings": list(condition.warnings)}


def presets_for_gutter() -> list[dict[str, str]]:
    return [
        {"condition": text, "description": symptom}
        for symptom, text in PRESETS.items()
        if parse(text).event == "operation"
    ]


def _conditions_in(document: Document) -> list[Literal]:
    find = launch_files.conditions_in if document.is_json else guard_calls.conditions_in
    return find(document.text)


def _cursor(document: Document, position: types.Position) -> tuple[Literal, int] | None:
    offset = document.offset_at(position)
    for literal in _conditions_in(document):
        if (index := literal.index_at(offset)) is not None:
            return literal, index
    return None
