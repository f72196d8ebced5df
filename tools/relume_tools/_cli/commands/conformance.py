"""`relume conformance`: tests backends against the contract."""

from pathlib import Path
from typing import Annotated

import typer


def conformance(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The backends to test.")],
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JSON report.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seed the examples.")] = None,
    examples: Annotated[
        int | None, typer.Option(metavar="N", help="Examples for each clause.")
    ] = None,
) -> int:
    """Test backends against the contract. Exit 1 if one fails."""
    import relume_conformance

    return relume_conformance.main(names, json=json, junit=junit, seed=seed, examples=examples)
