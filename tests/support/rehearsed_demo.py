"""The demo's training with one item left out of its state. As a script: FOLDER ITEM."""

import runpy
import sys
from pathlib import Path

import relume
from relume.plugin import build_fresh

TRAIN = Path(__file__).parents[2] / "examples" / "demo" / "train.py"
DEMO = runpy.run_path(str(TRAIN))


def split(item):
    """Give the state without the item, and the item."""
    state = build_fresh(DEMO["make_state"]())
    return state, {item: state.pop(item)}


def main(folder, item):
    state, beside = split(item)
    with relume.Run(folder, keep_last=1) as run:
        start, state = run.resume(state)
        for done in range(start + 1, 100):
            DEMO["learn"](state | beside)
            if done % 5 == 0:
                run.save(done, state)


if __name__ == "__main__":
    main(*sys.argv[1:])
