"""`relume backends`: lists the installed backends."""

from typing import Any

from relume_tools._cli import terminal
from relume_tools._cli.options import Json


def backends(as_json: Json = False) -> None:
    """List the installed backends, and what each can do."""
    from relume_tools._work.backends import ROLES, installed

    report = installed()
    if as_json:
        terminal.print_json(report)
        return
    table = [["backend", "role", "name", "capabilities"]]
    for name, backend in report.items():
        rows = [_as_row(role, entry) for role in ROLES for entry in backend[role]]
        if backend["error"]:
            rows.insert(0, ["unusable", "", backend["error"]])
        # A backend with no role only listens to events.
        first, *rest = rows or [["hooks", "", ""]]
        table.append([name, *first])
        table += [["", *row] for row in rest]
    terminal.print_table(table, "<<<<", header=True)


def _as_row(role: str, entry: dict[str, Any]) -> list[str]:
    if not entry["available"]:
        text = f"needs {entry['install']}"
    elif role == "formats":
        text = ", ".join(["read", *entry["capabilities"]])
    else:
        text = ", ".join(entry["capabilities"])
    return [role.removesuffix("s"), entry["name"], text]
