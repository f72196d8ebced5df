"""The ratios that relume aims for. Sections add rows, which are printed together at the end."""

_rows: list[tuple[str, float, str]] = []


def note(work: str, ratio: float, target: str) -> None:
    _rows.append((work, ratio, target))


def show() -> None:
    if _rows:
        print(f"\n{'ratios':<74}{'measured':>9}  target")
    for work, ratio, target in _rows:
        print(f"  {work:<72}{ratio:>9.2f}  {target}")
