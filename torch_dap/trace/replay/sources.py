"""Which text to show for a recorded file: the one on disk while it is unchanged, else the trace's copy.

A trace's paths are not trusted. A file that it names is opened only if it is in a folder that the user's launch names.
"""

import os
import stat
import tokenize
from collections.abc import Sequence
from typing import Any

from ..errors import TraceError
from ..part import Part
from ..sites import SourceFile, file_name

Json = dict[str, Any]


class Sources:
    def __init__(self, parts: Sequence[Part], workspace: str, mappings: Sequence[Json]) -> None:
        self._mappings = [(str(each["remoteRoot"]), os.path.join(workspace, each["localRoot"])) for each in mappings]
        self._roots = [os.path.realpath(root) for root in (workspace, *(local for _, local in self._mappings))]
        files = {path: file for part in reversed(parts) for path, file in part.files.items()}
        self._files = list(files.values())
        self._references = {path: number for number, path in enumerate(files, 1)}
        self._changes = {path: self._change(file) for path, file in files.items()}

    def warnings(self) -> list[str]:
        return [
            f"{self._local(file.path)} {change} since this trace was recorded; showing the recorded copy."
            for file in self._files
            if (change := self._changes[file.path]) and file.source is not None
        ]

    def describe(self, path: str) -> Json:
        source: Json = {"name": file_name(path), "path": self._local(path)}
        change = self._changes.get(path, "is unknown")
        if change is None:
            return source
        number = self._references.get(path)
        if number is not None and self._files[number - 1].source is not None:
            return {**source, "sourceReference": number, "origin": f"as recorded; the file {change}"}
        return {"name": source["name"], "presentationHint": "deemphasize", "origin": f"the file {change}"}

    def is_users(self, path: str) -> bool:
        return path in self._references and self._files[self._references[path] - 1].source is not None

    def text(self, reference: int) -> str:
        source = self._files[reference - 1].source if 0 < reference <= len(self._files) else None
        if source is None:
            raise TraceError("the trace holds no copy of this file")
        return source

    def recorded_paths(self, source: Json) -> set[str]:
        """The recorded files that a source in a request stands for."""
        if 0 < (reference := source.get("sourceReference") or 0) <= len(self._files):
            return {self._files[reference - 1].path}
        wanted = source.get("path") or ""
        named = (file.path for file in self._files if file_name(file.path).lower() == file_name(wanted).lower())
        return {path for path in named if _real(self._local(path)) == _real(wanted)}

    def _local(self, path: str) -> str:
        for remote, local in self._mappings:
            prefix = remote.replace("\\", "/").rstrip("/") + "/"
            if path.replace("\\", "/").startswith(prefix):
                return os.path.normpath(os.path.join(local, path.replace("\\", "/")[len(prefix) :]))
        return path

    def _change(self, file: SourceFile) -> str | None:
        local = self._local(file.path)
        try:
            # On Windows, even asking about a path on another host contacts that host.
            status = None if local == file.path and local.replace("\\", "/").startswith("//") else os.stat(local)
        except (OSError, ValueError):
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            return "has moved or changed"
        if file.source is not None and self._is_in_workspace(local):
            return None if _has_text(local, file.source) else "has changed"
        if status.st_size != file.size:
            return "has changed"
        return None if status.st_mtime_ns == file.modified else "may have changed"

    def _is_in_workspace(self, path: str) -> bool:
        return any(os.path.realpath(path).startswith(os.path.join(root, "")) for root in self._roots)


def _has_text(path: str, text: str) -> bool:
    try:
        with tokenize.open(path) as file:
            return file.read(len(text) + 1) == text
    except (OSError, SyntaxError, ValueError):
        return False


def _real(path: str) -> str:
    return path if "\0" in path else os.path.normcase(os.path.realpath(path))
