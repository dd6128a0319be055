"""Write launch.json's schema into package.json: the adapter's own settings, and the keys that debugpy takes."""

import json
from pathlib import Path
from typing import Any

from torch_dap.adapter.settings import SETTINGS
from torch_dap.trace.options import RECORD_KEYS

MANIFEST = Path(__file__).resolve().parents[1] / "package.json"

Schema = dict[str, Any]


def key(kind: str | list[str], description: str, **more: Any) -> Schema:
    return {"type": kind, "description": description, **more}


def flag(description: str, default: bool = False) -> Schema:
    return key("boolean", description, default=default)


def strings(description: str, kind: str | list[str] = "array") -> Schema:
    return key(kind, description, items={"type": "string"})


def address(description: str) -> Schema:
    host, port = key("string", "The host.", default="127.0.0.1"), key(["integer", "string"], "The port.")
    return key("object", description, properties={"host": host, "port": port}, required=["port"])


PATH_MAPPING = {
    "localRoot": key("string", "A folder as the editor sees it.", default="${workspaceFolder}"),
    "remoteRoot": key("string", "The same folder as the program sees it."),
}
RULE = {
    "path": key("string", "A file, a folder or a glob."),
    "module": key("string", "A dotted module name."),
    "include": flag("Whether it counts as your code."),
}
RELOAD = {
    "enable": flag("Turn reloading on."),
    "include": strings("Globs of the files to reload."),
    "exclude": strings("Globs of the files to leave alone."),
}
PRESENTATION = {
    names: key("string", f"How to show {names} names.", enum=["group", "hide", "inline"])
    for names in ("all", "class", "function", "protected", "special")
}

COMMON = {
    "justMyCode": flag("Step through and show only your own code.", default=True),
    "rules": key("array", "Code to count as yours, or not.", items={"type": "object", "properties": RULE}),
    "subProcess": flag("Debug child processes too, such as workers and ranks.", default=True),
    "pathMappings": key(
        "array",
        "Where the program's files are, when it sees them under other paths.",
        items={"type": "object", "properties": PATH_MAPPING, "required": list(PATH_MAPPING)},
    ),
    "resolveSymlinks": flag("Follow symbolic links when matching paths."),
    "redirectOutput": flag("Copy the program's output to the Debug Console."),
    "showReturnValue": flag("Show what a function returned after stepping out of it."),
    "variablePresentation": key("object", "How Variables shows each kind of name.", properties=PRESENTATION),
    "breakOnSystemExitZero": flag("Treat a successful SystemExit as an uncaught exception."),
    "steppingResumesAllThreads": flag("Let the other threads run during a step.", default=True),
    "autoReload": key("object", "Reload modules when their files change.", properties=RELOAD),
    "django": flag("Debug Django templates."),
    "jinja": flag("Debug Jinja templates."),
    "logToFile": flag("Write debugpy's logs to files."),
}
LAUNCH = {
    "program": key("string", "The script to run.", default="${file}"),
    "module": key("string", "The module to run, as with python -m."),
    "code": strings("The code to run, as with python -c.", ["string", "array"]),
    "args": strings("The program's arguments. One string is left to the shell to split.", ["array", "string"]),
    "python": strings(
        "The interpreter that has your torch. If left out, the extension finds one.", ["string", "array"]
    ),
    "pythonArgs": strings("Arguments for the interpreter."),
    "cwd": key("string", "The program's working folder.", default="${workspaceFolder}"),
    "env": key("object", "Environment variables; null unsets one.", additionalProperties={"type": ["string", "null"]}),
    "console": key(
        "string",
        "Where the program reads and writes.",
        enum=["integratedTerminal", "internalConsole", "externalTerminal"],
        default="integratedTerminal",
    ),
    "consoleTitle": key("string", "The title of the program's terminal."),
    "stopOnEntry": flag("Stop at the first line."),
    "onTerminate": key("string", "How the Stop button ends the program.", enum=["kill", "KeyboardInterrupt"]),
    "terminateChildProcesses": flag("End the program's children with it.", default=True),
    "gevent": flag("Debug code that gevent has patched."),
    "sudo": flag("Run the program with sudo. Needs a terminal."),
}
ATTACH = {
    "connect": address("Where the program waits, after debugpy.listen or torch-dap run --listen."),
    "listen": address("Where to wait for a program that calls debugpy.connect."),
    "processId": key(["integer", "string"], "The id of a running Python process."),
}
ONLY_FOR_LAUNCH = {"trace"}


def configuration_attributes() -> Schema:
    ours = {setting.key: {"description": setting.description, **setting.schema} for setting in SETTINGS}
    ours["record"]["properties"] = {name: {"description": text} for name, text in RECORD_KEYS.items()}
    for_attach = {name: schema for name, schema in ours.items() if name not in ONLY_FOR_LAUNCH}
    return {
        "launch": {"properties": {**ours, **LAUNCH, **COMMON}},
        "attach": {"properties": {**for_attach, **ATTACH, **COMMON}},
    }


if __name__ == "__main__":
    manifest = json.loads(MANIFEST.read_text(encoding="utf-8"))
    manifest["contributes"]["debuggers"][0]["configurationAttributes"] = configuration_attributes()
    MANIFEST.write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
