"""The ratios that relume aims for. Sections add rows, which are printed together at the end."""

_rows: list[str] = []


def at_most(target: float, work: str, measured: float) -> None:
    _note(work, measured, f"at most {target:g}", is_met=round(measured, 2) <= target)


def at_least(target: float, work: str, measured: float) -> None:
    _note(work, measured, f"at least {target:g}", is_met=round(measured, 2) >= target)


def floor(loop: str, measured: float) -> None:
    """Give the last row's figure for the barest loop that does the unavoidable work."""
    _rows.append(f"    {'floor: ' + loop:<70}{measured:>9.2f}")


def _note(work: str, measured: float, target: str, *, is_met: bool) -> None:
    _rows.append(f"  {work:<72}{measured:>9.2f}  {target}{'' if is_met else ': missed'}")


def show() -> None:
    if _rows:
        print(f"\n{'ratios':<74}{'measured':>9}  target", *_rows, sep="\n")
