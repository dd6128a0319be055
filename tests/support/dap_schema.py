"""Checks messages against DAP's schema where a copy lies beside the checkout, and their required fields elsewhere."""

import functools
import json
from pathlib import Path

import jsonschema

SCHEMA_FILE = Path(__file__).resolve().parents[3] / "shared" / "dap" / "debugAdapterProtocol.json"

_REQUIRED = {
    "request": {"seq": int, "command": str},
    "response": {"seq": int, "request_seq": int, "success": bool, "command": str},
    "event": {"seq": int, "event": str},
}


@functools.cache
def _definitions():
    return json.loads(SCHEMA_FILE.read_text("utf-8"))["definitions"] if SCHEMA_FILE.exists() else None


@functools.cache
def _validator(name):
    return jsonschema.Draft4Validator({"$ref": f"#/definitions/{name}", "definitions": _definitions()})


def violations(message):
    kind = message.get("type")
    if kind not in _REQUIRED:
        return [f"unknown type in {message}"]
    if lacking := [key for key, wanted in _REQUIRED[kind].items() if type(message.get(key)) is not wanted]:
        return [f"{lacking} missing from {message}"]
    if _definitions() is None:
        return []
    subject = message["event" if kind == "event" else "command"]
    name = subject[:1].upper() + subject[1:] + kind.title()
    if kind == "response" and not message["success"]:
        name = "ErrorResponse"
    elif name not in _definitions():
        name = kind.title()
    return [f"{name}: {error.message[:300]} at {error.json_path}" for error in _validator(name).iter_errors(message)]
