"""The position of a DataLoader that another library's wrapper iterates."""

from collections.abc import Callable
from typing import Any

from relume import ContractError
from relume.plugin import Scope
from relume_torch._framework.epochs import (
    NOTES,
    Notes,
    check_notes,
    check_workers,
    resume,
    take_notes,
)
from relume_torch._framework.loaders import is_stateful_loader
from relume_torch._framework.sampling import Sampling
from relume_torch._private import loaders as private


class LoaderPosition:
    """Where a `DataLoader` or a `StatefulDataLoader` is, for the `Branch` of a wrapper around it.

    The branch's content is `notes`, merged with the loader's own state if it has one. On a restore
    the content calls `check`, and the rebuild calls `restore`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._sampling = loader, Sampling(loader)
        self._is_stateful = is_stateful_loader(loader)

    @property
    def iterator(self) -> Any:
        """The iterator that the loader keeps. A plain one keeps it only for persistent workers."""
        return private.running_iterator(self._loader)

    @property
    def in_epoch(self) -> bool:
        """Whether the loader knows that it is in an epoch. A plain one does only once restored."""
        if self._is_stateful:
            return private.is_in_epoch(self._loader) and not private.is_primed(self._loader)
        pending = private.pending_start(self._loader)
        return bool(pending and pending.in_epoch)

    @property
    def is_split(self) -> bool:
        """Whether it gives only one rank's share of an epoch."""
        return self._sampling.shares() is not None

    def notes(
        self,
        scope: Scope,
        iterator: Any = None,
        *,
        reads_ahead: bool = False,
        is_last: bool = False,
        keep_order: bool = False,
    ) -> dict[str, Any]:
        """Give what a resume needs beside the loader's own state, and warn of what it would lack.

        Args:
            scope: That of the save.
            iterator: The loader's iterator for the pass under way, if there is one.
            reads_ahead: The wrapper fetches a batch before it gives out the one before.
            is_last: Such a wrapper has given out the epoch's last batch.
            keep_order: Save this epoch's order, even if the sampler could work it out again.
        """
        loader, more = self._loader, Notes()
        if iterator is not None and reads_ahead:
            more |= {"reads_ahead": True, "is_last": is_last}
        if iterator is not None and not self._is_stateful:
            ahead = 1 if reads_ahead and not is_last else 0
            more["skip"] = private.batches_given(iterator) - ahead
        if self.iterator is not None and not self._is_stateful:
            more["workers_alive"] = True
        in_epoch = iterator is not None or self.in_epoch
        if private.is_primed(loader) and loader.num_workers:
            # The workers have been fetching the first epoch ever since it was asked for its state.
            iterator = self.iterator
        if iterator is not None and not is_last and (keep_order or self._sampling.forgets_order):
            more |= self._notes_on_order(iterator, scope, reads_ahead=reads_ahead)
        return {NOTES: take_notes(loader, in_epoch=in_epoch, order=more.pop("order", None)) | more}

    def check(self, scope: Scope) -> None:
        """Raise `ContractError` if what was saved would mean something else for this loader."""
        saved = scope.saved
        if not isinstance(saved, dict):
            raise ContractError("the target is a data loader, and none was saved there")
        notes = saved.get(NOTES)
        was_stateful = notes is None or private.saved_workers(saved) is not None
        if was_stateful != self._is_stateful and (notes is None or notes["in_epoch"]):
            before, now = ("stateful", "plain") if was_stateful else ("plain", "stateful")
            raise ContractError(
                f"a {before} loader was saved, and this is {now}; build it the same"
            )
        if self._is_stateful:
            check_workers(self._loader, saved)
        if notes is not None:
            check_notes(self._loader, notes, scope)
        elif self._sampling.forgets_order or hasattr(self._sampling.innermost, "set_epoch"):
            scope.warn("the checkpoint has the loader's position, but not its epoch or order")

    def restore(
        self,
        saved: dict[str, Any],
        *,
        load: Callable[[dict[str, Any]], object] | None = None,
        on_empty_pass: Callable[[], None] | None = None,
    ) -> None:
        """Have the next pass give the rest of the saved epoch.

        Args:
            saved: The restored content.
            load: What gives a stateful loader its own state, in place of `load_state_dict`.
            on_empty_pass: Called as that pass begins, if the save was made with `is_last`.
        """
        own = {key: part for key, part in saved.items() if key not in (NOTES, "generators")}
        notes = saved.get(NOTES, {})
        if self._is_stateful:
            self._loader.next_iter_state = None
            (load or self._loader.load_state_dict)(own)
        resume(self._loader, notes, on_empty_pass if notes.get("is_last") else None)

    def leave_epoch(self) -> None:
        """Take up a restored epoch and load nothing, so that the next pass is a new one."""
        if self._is_stateful and private.is_in_epoch(self._loader):
            private.pass_over_indices(iter(self._loader), 1)

    def _notes_on_order(self, iterator: Any, scope: Scope, *, reads_ahead: bool) -> Notes:
        sampling = self._sampling
        if (order := sampling.listed_order() or sampling.order(iterator)) is not None:
            return {"order": order}
        if private.batches_given(iterator) >= len(self._loader):
            if not reads_ahead:
                return {}
            if batch := private.indices_just_given(iterator):
                return {"last_batch": [int(index) for index in batch]}
        scope.warn(
            f"its {type(sampling.innermost).__name__} has let go of its order, so the rest of this "
            "epoch will not resume exactly; save a few batches earlier, or at its last"
        )
        return {}
