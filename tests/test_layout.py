"""The arrows between the packages, and what each may take from outside."""

import ast
import sys
from graphlib import TopologicalSorter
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
    "notebook": ({"conditions", "tensors", "engine", "agent", "trace", "cli", "guarding"}, {"torch"}),
    "lsp": ({"conditions", "observations"}, {"pygls", "lsprotocol"}),
}
PYDEVD = ("pydevd", "_pydev")
#: A row imports only from rows above it, and the parts of one row never import each other.
ENGINE_LAYERS = [
    {"base"},
    {"ops"},
    {"check", "report"},
    {"plan"},
    {"context"},
    {"rewind"},
    {"hooks", "checks"},
    {"runtime"},
    {"core"},
    {"__init__"},
]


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


def module_graph():
    """For each file of the package, the files that it imports, under TYPE_CHECKING and inside functions too."""
    files = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}

    def file_of(name):
        candidates = ((*name,), (*name, "__init__"), (*name[:-1],), (*name[:-1], "__init__"))
        return next(candidate[1:] for candidate in candidates if candidate in files)

    return {
        module[1:]: {
            file_of(name) for name, _ in imports_of(path) if name[0] == "torch_dap" and name[1:] != ["__version__"]
        }
        for module, path in files.items()
    }


def engine_imports():
    for importer, imported in module_graph().items():
        yield from ((importer[1:], each[1:]) for each in imported if importer[0] == each[0] == "engine")


def test_no_file_is_in_an_import_circle():
    graph = module_graph()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_no_folder_has_more_than_twenty_files():
    sizes = {path.parent.name: len(list(path.parent.glob("*.py"))) for path in PACKAGE.rglob("__init__.py")}
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_the_engine_imports_only_from_lower_layers():
    row = {part: number for number, parts in enumerate(ENGINE_LAYERS) for part in parts}
    assert [(a, b) for a, b in engine_imports() if a[0] != b[0] and row[a[0]] <= row[b[0]]] == []


def test_no_check_imports_another():
    between = [(a, b) for a, b in engine_imports() if a[0] == b[0] == "checks" and a[1] != b[1]]
    assert {importer for importer, _ in between} == {("checks", "registry")}


def test_the_engines_base_has_no_torch():
    assert [
        path for path in (PACKAGE / "engine/base").glob("*.py") if any(n[0] == "torch" for n, _ in imports_of(path))
    ] == []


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


def test_only_one_folder_uses_private_names_of_torch():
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
            users.add(path.parent.name)
    assert users == {"torch_internals"}


@pytest.mark.parametrize("subcommand", ["run", "adapter", "lsp", "trace", "doctor"])
def test_a_subcommand_starts_without_torch(subcommand):
    code = (
        f"import sys, torch_dap.cli.{subcommand}; from torch_dap import guard, Trace; sys.exit('torch' in sys.modules)"
    )
    assert python("-c", code).status == 0
