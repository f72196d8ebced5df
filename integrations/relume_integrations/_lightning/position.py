"""Where a fit is in its training data.

Loaders with a `state_dict` are items of the state. Any other is *replayed*: its epoch is begun
again with the generators as they were then, and the batches that were used are dropped.
"""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from relume import ContractError, InexactWarning
from relume_integrations._draws import differing, set_draws, take_draws
from relume_integrations._lightning.private import Loops, Method
from relume_integrations._loading import Loading, draws_in_workers
from relume_torch.wrappers import LoaderPosition

_STATEFUL = "use torchdata's StatefulDataLoader"


class Position:
    """Owns the snapshots of the generators from the moments at which the data order was decided."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._made: dict[str, Any] = {}
        """From the last call of `train_dataloader`."""
        self._opened: dict[str, Any] = {}
        """From the start of this epoch's pass."""
        self._begun: dict[int, dict[str, Any]] = {}
        """For each loader, from the batch at which it last began. A sampler shuffles only then."""
        self._unfetched = 0
        """Batches that Lightning counts in this epoch because a `ckpt_path` did."""
        loops.around("making_loaders", self._making_loaders)
        loops.around("loaders_made", self._loaders_made)
        loops.around("batch", self._batch)

    def _making_loaders(self, make: Method) -> None:
        if self._loops.will_make_loaders:
            self._made = {"epoch": self._loops.trainer.current_epoch, "draws": take_draws()}
        make()

    def _loaders_made(self, load_states: Method) -> None:
        load_states()
        self._opened = self._opening()

    def open_epoch(self, start: Method) -> None:
        """Call Lightning's start of an epoch. The first pass was begun as the loaders were made."""
        opening, passes = self._opening(), self._loops.current_pass
        start()
        if self._loops.current_pass is not passes:
            self._opened = opening
        self._begun, self._unfetched = {}, self._loops.batches_done

    def _opening(self) -> dict[str, Any]:
        alive = [_has_workers(loader) for loader in self._loops.loaders]
        return {"draws": take_draws(), "own": self._loading().draws(), "workers_alive": any(alive)}

    def _batch(self, train: Method, *arguments: Any) -> None:
        index = self._loops.batches_done - self._unfetched
        for number, length in enumerate(self._lengths):
            if index == 0 or (length and index % length == 0):
                self._begun[number] = {"batch": index, "draws": take_draws()}
        train(*arguments)

    @property
    def _lengths(self) -> list[int | None]:
        return [_length(loader) for loader in self._loops.loaders]

    def stateful_loaders(self) -> dict[int, Any]:
        loaders = self._loops.loaders
        return dict(enumerate(loaders)) if all(map(_has_state, loaders)) else {}

    def describe(self, *, in_epoch: bool) -> dict[str, Any]:
        loops = self._loops
        self._warn_of_unsaved()
        loading = self._loading().describe()
        notes = {"made": self._made, "loading": loading, "validated": loops.has_validated}
        if not in_epoch:
            return notes
        notes |= {"fetched": loops.fetched, "lengths": self._lengths}
        if self.stateful_loaders():
            return notes | {"between": loops.between_loaders_and_loop()}
        replay = {"opened": self._opened, "begun": self._begun, "unfetched": self._unfetched}
        return notes | replay | {"to_drop": loops.fetched - self._unfetched - loops.reads_ahead}

    def make_loaders(self, notes: dict[str, Any]) -> dict[int, Any]:
        """Make the loaders as the saved run did, and give those that have a state."""
        set_draws(notes["made"]["draws"])
        self._loops.make_loaders(notes["made"]["epoch"])
        if notes.get("lengths", self._lengths) != self._lengths:
            raise ContractError(
                f"it was saved inside an epoch of {notes['lengths']} batches, and there are now "
                f"{self._lengths}; use the same data, batch size and number of processes, or "
                "rewind to the end of an epoch"
            )
        return self.stateful_loaders()

    def go_on(self, notes: dict[str, Any]) -> None:
        """Bring the loaders to where they were. It draws, so restore the generators after it."""
        self._warn_of_workers(notes)
        if notes["validated"]:
            # Persistent workers draw their seeds only once, and the saved run is past that.
            for loader in self._loops.make_validation_loaders():
                if getattr(loader, "persistent_workers", False):
                    iter(loader)
        if "between" in notes:
            self._loops.open_data_at(notes["between"])
        elif "opened" in notes:
            self._replay(notes)
        else:
            self._leave_last_epoch()
        if "fetched" in notes:
            self._loops.set_fetched(notes["fetched"])
        for problem in self._loading().restore(notes["loading"]):
            warn(problem)

    def _leave_last_epoch(self) -> None:
        """Lightning counts batches, so it leaves a loader before that has met its end."""
        for loader in self.stateful_loaders().values():
            if isinstance(loader, DataLoader):
                LoaderPosition(loader).leave_epoch()

    def _replay(self, notes: dict[str, Any]) -> None:
        self._opened, self._begun = notes["opened"], notes["begun"]
        self._unfetched = notes["unfetched"]
        if not self._opened["workers_alive"]:
            self._loops.end_workers()
        set_draws(self._opened["draws"])
        self._loading().set_draws(self._opened["own"])
        self._loops.open_data()
        draws_at = {begun["batch"]: begun["draws"] for begun in self._begun.values()}
        is_watched = any(map(_streams_in_this_process, self._loops.loaders))
        for batch in range(notes["to_drop"]):
            if batch in draws_at:
                set_draws(draws_at[batch])
            before = take_draws() if is_watched else {}
            if not self._loops.fetch():
                raise ContractError(
                    f"it was saved after {notes['to_drop']} batches of an epoch, and the data now "
                    f"ends after {batch}; use the same data"
                )
            if before and differing(before, take_draws()):
                is_watched = False
                warn(
                    "the training stream draws from a global generator, so its batches may differ "
                    "if training does too; give it a generator of its own, or workers"
                )

    def _warn_of_unsaved(self) -> None:
        loaders = self._loops.loaders
        if self.stateful_loaders():
            return
        if any(map(_has_state, loaders)):
            warn(f"only some of the training loaders have a state, so none is saved; {_STATEFUL}")
        elif any(_has_state(getattr(loader, "dataset", None)) for loader in loaders):
            warn(f"a plain DataLoader does not save its dataset's state_dict; {_STATEFUL}")
        elif any(isinstance(loader, Iterator) for loader in loaders):
            warn(f"the training data is an iterator, which cannot be replayed; {_STATEFUL}")

    def _warn_of_workers(self, notes: dict[str, Any]) -> None:
        """A worker's generators come back only if it loads all that it had loaded."""
        is_first_pass = "opened" in notes and not notes["opened"]["workers_alive"]
        if is_first_pass or self.stateful_loaders():
            # A loader that was restored warns by itself.
            return
        for loader in self._loops.loaders:
            if getattr(loader, "persistent_workers", False) and draws_in_workers(loader):
                warn("loading draws in workers that begin afresh; turn persistent_workers off")

    def _loading(self) -> Loading:
        return Loading(self._loops.loaders)


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _has_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and LoaderPosition(loader).iterator is not None


def _streams_in_this_process(loader: Any) -> bool:
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return is_stream and not loader.num_workers


def _length(loader: Any) -> int | None:
    is_sized = isinstance(getattr(loader, "dataset", loader), Sized)
    return len(loader) if is_sized and isinstance(loader, Sized) else None


def warn(message: str) -> None:
    warnings.warn(f"RunCallback: {message}", InexactWarning, stacklevel=2)
