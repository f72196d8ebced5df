"""relume beside DCP's `async_save` through pinned memory."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from loop import ROUNDS, Saver, shrunk_state, time_saves
from timing import emptied, evict, sync
from torch.distributed.checkpoint import staging

import relume


def pinned_staging(folder: Path) -> dict[str, object]:
    """Give the options that have DCP keep its pinned copy from one save to the next."""
    if torch.__version__ < "2.9":
        return {"storage_writer": dcp.FileSystemWriter(folder, cache_staged_state_dict=True)}
    # Staging on another thread would let the next step change what is being saved.
    options = staging.StagingOptions(use_shared_memory=False, use_async_staging=False)
    return {"checkpoint_id": folder, "async_stager": staging.DefaultStager(options)}


def main(folder: Path, shrink: int) -> None:
    print(f"\ntorch {torch.__version__} on {torch.cuda.get_device_name()}")
    state = {name: torch.tensor(x, device="cuda") for name, x in shrunk_state(shrink).items()}
    pinned = [torch.empty(tensor.shape, pin_memory=True) for tensor in state.values()]
    square = torch.eye(-(-4096 // shrink), device="cuda")
    other, pending = folder / "other", []
    dcp_options = pinned_staging(other)

    def train() -> None:
        for _ in range(8):
            square @ square
        for tensor in state.values():
            tensor += 1
        torch.cuda.synchronize()

    def copy(step: int) -> None:
        for out, tensor in zip(pinned, state.values(), strict=True):
            out.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()

    def save_dcp(step: int) -> None:
        pending.append(dcp.async_save(state, **dcp_options))

    def finished(restore):
        return lambda: (restore(), torch.cuda.synchronize())

    with (
        relume.Run(folder / "run", keep_last=1) as run,
        relume.Run(folder / "omitting", keep_last=1) as omitting,
    ):
        savers = {
            "relume": Saver(lambda step: run.save(step, state), run.wait),
            "a copy into pinned memory": Saver(copy, lambda: None),
            "DCP": Saver(save_dcp, lambda: pending.pop().result()),
        }
        timings = time_saves(savers, train, other, shrink)
        frozen = {"trainable": [], "omit": ["**"]}
        for step in range(ROUNDS):
            timings.time(
                "stall of a steady save",
                "relume, all under omit=",
                lambda step=step: omitting.save(step, state, **frozen),
            )
            omitting.wait()

    expected = {name: tensor.clone() for name, tensor in state.items()}
    relume.save(emptied(other) / "relume", state)
    dcp.save(state, checkpoint_id=other / "dcp", no_dist=True)
    sync(other)
    restores = {
        "relume": lambda: relume.restore(other / "relume", state),
        "DCP": lambda: dcp.load(state, checkpoint_id=other / "dcp", no_dist=True),
    }
    for _ in range(ROUNDS):
        for name, restore in restores.items():
            train()
            evict(other)
            timings.time("cold restore", name, finished(restore))
            if not all(map(torch.equal, state.values(), expected.values())):
                sys.exit(f"{name} restored wrong values")
    timings.show()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device")
    main(Path(sys.argv[1]), int(sys.argv[2]))
