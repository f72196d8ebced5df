"""The part of the `cuda` section that runs on the simulated runtime. It prints JSON.

Another stream is still writing to the state as each save begins, as FSDP2's reductions may be.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import states
import torch
from simulator.runtime import counting

import relume


def main(folder: Path) -> None:
    state = {name: torch.tensor(array, device="cuda") for name, array in states.large().items()}
    pinned = {name: torch.empty(x.shape, pin_memory=True) for name, x in state.items()}
    size, late, found = sum(x.nbytes for x in state.values()), next(iter(state)), {}

    def count(name: str, save: Callable[[], object], saved: Callable[[], object]) -> None:
        news = torch.full_like(state[late], len(found), device="cpu", pin_memory=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            state[late].copy_(news, non_blocking=True)
        with counting() as counts:
            save()
        found[name] = {
            "copies": counts.bytes_to_host / size,
            "waits": counts.waits,
            "is_right": torch.equal(torch.as_tensor(saved()), news),
        }

    def read(name: str) -> object:
        with relume.open(folder / name) as checkpoint:
            return checkpoint.read(late)

    def copy() -> None:
        for name, tensor in state.items():
            pinned[name].copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()

    with relume.Run(folder / "run") as run:
        count("Run.save", lambda: (run.save(1, state), run.wait()), lambda: read("run"))
    count("relume.save", lambda: relume.save(folder / "one", state), lambda: read("one"))
    count("a bare loop", lambda: (torch.cuda.synchronize(), copy()), lambda: pinned[late])
    count("a bare loop with one wait", copy, lambda: pinned[late])
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
