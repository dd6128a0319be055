"""The Variables panel as a user would work it, and golden files of what it shows."""

import os
from pathlib import Path

GOLDEN = Path(__file__).parent / "golden"


class Panel:
    def __init__(self, stop):
        self.stop = stop
        self.client = stop.client

    def row(self, *path):
        row = self.stop.locals()[path[0]]
        for name in path[1:]:
            row = self.inside(row)[name]
        return row

    def inside(self, row, **paging):
        return self.client.variables(row["variablesReference"], **paging)

    def walk(self, rows, depth, shut=("raw",), indent=0):
        """Each row with its indentation, leaving closed those named in `shut` and debugpy's own groups."""
        for name, row in rows.items():
            if not name.endswith(" variables"):
                yield indent, row
                if depth and row["variablesReference"] and name not in shut and not is_lazy(row):
                    yield from self.walk(self.inside(row), depth - 1, shut, indent + 1)

    def text(self, names, depth, shut=("raw",)):
        found = self.stop.locals()
        lines = []
        for indent, row in self.walk({name: found[name] for name in names}, depth, shut):
            expression = f"    <- {row['evaluateName']}" if row.get("evaluateName", row["name"]) != row["name"] else ""
            lines.append(f"{'  ' * indent}{row['name']}: {row['value']}{expression}\n")
        return "".join(lines)

    def set(self, parent, name, value):
        return self.client.request(
            "setVariable", variablesReference=parent["variablesReference"], name=name, value=value
        )


def is_lazy(row):
    return row.get("presentationHint", {}).get("lazy", False)


def assert_golden(name, text):
    """UPDATE_GOLDEN=1 rewrites the file. A missing one fails."""
    path = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")
