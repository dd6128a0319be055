"""The arrows between the packages, and what each may take from outside."""

import ast
import sys
from pathlib import Path

import pytest

from tests.support.programs import python

PACKAGE = Path(__file__).parents[1] / "torch_dap"

#: For each folder: the folders that it may import, and the libraries beyond the standard one.
ALLOWED = {
    "conditions": (set(), set()),
    "observations": (set(), set()),
    "tensors": (set(), {"torch", "numpy", "safetensors"}),
    "engine": ({"conditions", "observations", "tensors"}, {"torch"}),
    "agent": (
        {"conditions", "observations", "tensors", "engine", "trace"},
        {"torch", "numpy", "safetensors", "debugpy", "pydevd"},
    ),
    "adapter": ({"conditions"}, {"debugpy"}),
    "trace": ({"conditions", "tensors", "engine"}, {"torch", "numpy", "safetensors", "xlsxwriter"}),
    "lsp": ({"conditions", "observations"}, {"pygls", "lsprotocol"}),
}
PYDEVD = ("pydevd", "_pydev")


def imports_of(path):
    """Each imported name in full, with whether the import was relative."""
    here = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*here[: len(here) - node.level + 1]] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from (([*base, *module, alias.name], bool(node.level)) for alias in node.names)


def test_every_folder_has_its_arrows():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*ALLOWED, "cli"}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_along_its_arrows(folder):
    folders, libraries = ALLOWED[folder]
    wrong = []
    for path in (PACKAGE / folder).rglob("*.py"):
        for (top, *rest), is_relative in imports_of(path):
            if top == "torch_dap":  # The agent's copy has another name, so only relative imports find it.
                is_right = is_relative and rest[0] in {folder, *folders, "__version__"}
            else:
                is_right = top in sys.stdlib_module_names or ("pydevd" if top.startswith(PYDEVD) else top) in libraries
            if not is_right:
                wrong.append(f"{path.name}: {'.'.join([top, *rest])}")
    assert wrong == []


def test_only_one_package_imports_pydevd():
    importers = {
        path.parent.name for path in PACKAGE.rglob("*.py") for name, _ in imports_of(path) if name[0].startswith(PYDEVD)
    }
    assert importers == {"pydevd_internals"}


def test_only_one_module_uses_private_names_of_torch():
    def is_private(parts):
        return (
            parts[0] == "torch"
            and all(map(str.isidentifier, parts))
            and any(part.startswith("_") and not part.startswith("__") for part in parts)
        )

    users = set()
    for path in PACKAGE.rglob("*.py"):
        attributes = (
            node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.Attribute)
        )
        names = [ast.unparse(node).split(".") for node in attributes] + [name for name, _ in imports_of(path)]
        if any(map(is_private, names)):
            users.add(path.name)
    assert users == {"torch_internals.py"}


@pytest.mark.parametrize("subcommand", ["run", "adapter", "lsp", "trace", "doctor"])
def test_a_subcommand_starts_without_torch(subcommand):
    code = (
        f"import sys, torch_dap.cli.{subcommand}; from torch_dap import guard, Trace; sys.exit('torch' in sys.modules)"
    )
    assert python("-c", code).status == 0
