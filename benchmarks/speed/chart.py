"""Draws the large state's timings."""

from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
from blocking import FLOORS
from timing import Timings


def draw(timings: Timings, path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(timings.seconds), figsize=(10, 3), sharey=True)
    for panel, (work, timed) in zip(panels, timings.seconds.items(), strict=True):
        by_name = {name: times for name, times in timed.items() if name not in FLOORS}
        colours = ["#d9622b" if name.startswith("relume") else "#9aa5b1" for name in by_name]
        bars = panel.barh(list(by_name), [*map(median, by_name.values())], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set(title=work, xlabel="seconds")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
