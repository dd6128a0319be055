"""Routes the protocol's requests, and tells the editor when a run has written something new."""

import asyncio
from collections.abc import Sequence
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from .. import __version__
from ..observations.journal import lines_on_disk
from . import annotations, condition_help
from .documents import Document
from .last_run import LastRun, Observed

# Few editors can watch a folder outside the workspace, so the server looks for itself.
_POLL_SECONDS = 0.5


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__("torch-dap", __version__, types.TextDocumentSyncKind.Full)
        self.break_command = annotations.EXPLAIN_BREAKPOINT
        self.polling: asyncio.Task[None] | None = None
        self._last_run = LastRun(self._lines_of, self._log)

    def document(self, uri: str) -> Document:
        return Document(self.workspace.get_text_document(uri))

    def observed(self, document: Document) -> Observed:
        self.look_for_runs()
        return self._last_run.of(document.real_path, document.lines)

    def publish(self, uri: str) -> None:
        document = self.document(uri)
        found = condition_help.diagnostics(document) + annotations.diagnostics(document, self.observed(document))
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found))

    def look_for_runs(self) -> None:
        if not self._last_run.refresh():
            return
        for uri in list(self.workspace.text_documents):
            self.publish(uri)
        workspace = self.client_capabilities.workspace
        if workspace and workspace.inlay_hint and workspace.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)

    async def poll(self) -> None:
        while True:
            try:
                self.look_for_runs()
            except Exception as error:  # One bad look must not end the watch.
                self._log(f"Could not show what the last run observed: {error!r}")
            await asyncio.sleep(_POLL_SECONDS)

    def _lines_of(self, path: str) -> Sequence[str]:
        for document in map(Document, self.workspace.text_documents.values()):
            if document.real_path == path:
                return document.lines
        return lines_on_disk(path)

    def _log(self, message: str) -> None:
        self.window_log_message(types.LogMessageParams(types.MessageType.Warning, message))


server = Server()


@server.feature(types.INITIALIZE)
def initialize(params: types.InitializeParams) -> None:
    options = params.initialization_options
    if isinstance(options, dict) and annotations.ADD_BREAKPOINT in (options.get("clientCommands") or ()):
        server.break_command = annotations.ADD_BREAKPOINT


@server.feature(types.INITIALIZED)
def initialized(params: types.InitializedParams) -> None:
    server.polling = asyncio.get_running_loop().create_task(server.poll())


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def did_open(params: types.DidOpenTextDocumentParams) -> None:
    server.publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def did_change(params: types.DidChangeTextDocumentParams) -> None:
    server.publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def did_close(params: types.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=['"', "'", " "]))
def completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    return condition_help.completions(server.document(params.text_document.uri), params.position)


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(params: types.HoverParams) -> types.Hover | None:
    document = server.document(params.text_document.uri)
    on_word = condition_help.hover(document, params.position)
    return on_word or annotations.hover(document, server.observed(document), params.position)


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def inlay_hint(params: types.InlayHintParams) -> list[types.InlayHint]:
    document = server.document(params.text_document.uri)
    return annotations.inlay_hints(document, server.observed(document), params.range)


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
def code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
    document = server.document(params.text_document.uri)
    return annotations.actions(document, server.observed(document), params.range, server.break_command)


@server.command(annotations.EXPLAIN_BREAKPOINT)
def explain_breakpoint(breakpoint: annotations.Breakpoint) -> None:
    advice = annotations.explain(breakpoint)
    server.window_show_message(types.ShowMessageParams(types.MessageType.Info, advice))


@server.feature("torchDap/checkCondition")
def check_condition(params: Any) -> dict[str, Any]:
    text = getattr(params, "text", None)
    if not isinstance(text, str):
        raise JsonRpcInvalidParams("torchDap/checkCondition needs the condition as 'text'")
    return condition_help.check_for_gutter(text)


@server.feature("torchDap/presets")
def presets(params: Any) -> list[dict[str, str]]:
    return condition_help.presets_for_gutter()
