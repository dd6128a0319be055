import json
import re
import runpy

import jsonschema
import pytest

import torch_dap
from tests.editors.code_server import EXTENSION
from torch_dap.adapter.settings import SETTINGS

MANIFEST = json.loads((EXTENSION / "package.json").read_text(encoding="utf-8"))
(DEBUGGER,) = MANIFEST["contributes"]["debuggers"]
SCHEMAS = DEBUGGER["configurationAttributes"]


def described_keys(schema, path=""):
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}", inner.get("description")
        yield from described_keys(inner, f"{path}.{name}")
    for inner in [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]:
        yield from described_keys(inner, path)


def filled_in(snippet):
    """The configuration that VS Code inserts for a snippet's body."""
    if isinstance(snippet, dict):
        return {key: filled_in(value) for key, value in snippet.items()}
    if isinstance(snippet, list):
        return [filled_in(value) for value in snippet]
    text = re.sub(r"\$\{\d:([^}]*)}", r"\1", snippet).replace("\\$", "$")
    return json.loads(text[1:]) if text.startswith("^") else text


def test_the_schema_is_in_step_with_the_adapter_s_settings():
    current = runpy.run_path(str(EXTENSION / "scripts" / "update_schema.py"))["configuration_attributes"]()
    assert current == SCHEMAS, "run: python vscode_extension/scripts/update_schema.py"
    assert {setting.key for setting in SETTINGS} <= SCHEMAS["launch"]["properties"].keys()


@pytest.mark.parametrize("request_kind", ["launch", "attach"])
def test_every_key_of_launch_json_is_described(request_kind):
    jsonschema.Draft7Validator.check_schema(SCHEMAS[request_kind])
    descriptions = dict(described_keys(SCHEMAS[request_kind]))
    assert ".scope.excludeOps" in descriptions
    assert [key for key, description in descriptions.items() if not description] == []


@pytest.mark.parametrize("label", ["current file", "module", "torchrun", "attach", "trace"])
def test_each_snippet_fits_the_schema(label):
    (snippet,) = (each for each in DEBUGGER["configurationSnippets"] if each["label"] == f"torch-dap: {label}")
    configuration = filled_in(snippet["body"])
    assert configuration.pop("type") == "torch-dap"
    del configuration["name"]
    jsonschema.validate(configuration, {**SCHEMAS[configuration.pop("request")], "additionalProperties": False})


def test_the_extension_has_the_package_s_version():
    assert MANIFEST["version"] == torch_dap.__version__


def test_the_lock_file_names_no_registry():
    lock = json.loads((EXTENSION / "package-lock.json").read_text(encoding="utf-8"))
    assert [name for name, package in lock["packages"].items() if "resolved" in package] == []
