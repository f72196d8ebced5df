"""`relume ls` and `relume backends`."""

import os
from typing import Any

import relume
from relume.plugin import Location
from relume_tools import _terminal as terminal


def _metric(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else terminal.brief(value)


def list_run(folder: str, *, as_json: bool) -> None:
    history = relume.Run(folder).history()
    if not history and not os.path.isdir(Location(folder).path):
        raise relume.NotFoundError(f"there is no run folder at {folder}")
    if not history and Location(folder).names:
        raise relume.NotFoundError(
            f"{folder} holds no numbered checkpoints; for a single one, use `relume inspect`"
        )
    if as_json:
        names = ("step", "path", "status", "problem", "metrics", "best")
        steps = [{n: getattr(one, n) for n in names} | {"bytes": one.nbytes} for one in history]
        best = next((one.step for one in history if one.best), None)
        terminal.print_json({"path": str(Location(folder)), "best": best, "steps": steps})
        return
    if not history:
        terminal.say(f"{folder} holds no checkpoints yet.")
        return
    rows = [["step", "size", "status", "metrics"]]
    for one in history:
        is_whole = one.status == "complete"
        status = {"unknown": "later format"}.get(one.status, one.status)
        metrics = " ".join(f"{name}={_metric(value)}" for name, value in one.metrics.items())
        size = terminal.size(one.nbytes) if is_whole else "-"
        rows.append([str(one.step), size, status + ", best" * one.best, metrics])
    terminal.print_table(rows, ">><<", header=True)
    for one in history:
        if one.problem and one.status != "incomplete":
            terminal.say(f"step {one.step}: {terminal.place(one.problem)}")


def list_backends(*, as_json: bool) -> None:
    report: dict[str, Any] = {}
    for name, backend in relume.backends().items():
        report[name] = {"api": backend.api, "error": backend.error}
        for role in ("frameworks", "formats", "groups"):
            report[name][role] = [
                {"name": spec.name, "available": spec.available}
                | {"capabilities": sorted(spec.capabilities)}
                | {"install": spec.extra or " ".join(spec.requires)}
                for spec in getattr(backend, role)
            ]
    if as_json:
        terminal.print_json(report)
        return
    rows = [["backend", "role", "name", "capabilities"]]
    for name, entry in report.items():
        own = [["unusable", "", entry["error"]]] if entry["error"] else []
        for role in ("frameworks", "formats", "groups"):
            for spec in entry[role]:
                can = ", ".join(["read"] * (role == "formats") + spec["capabilities"])
                text = can if spec["available"] else f"needs {spec['install']}"
                own.append([role.removesuffix("s"), spec["name"], text])
        rows += [[name * (i == 0), *row] for i, row in enumerate(own or [["hooks", "", ""]])]
    terminal.print_table(rows, "<<<<", header=True)
