"""What the conformance suite tests the loaders with. They have no arrays of their own."""

from typing import Any

from torchdata import nodes


class LoaderKit:
    """Loaders that have given another number of items for each seed."""

    def objects(self, seed: int) -> list[Any]:
        loader = nodes.Loader(nodes.IterableWrapper(range(1000)))
        items = iter(loader)
        for _ in range(1 + seed % 997):
            next(items)
        return [loader]

    def observe(self, loader: Any) -> object:
        # One that was just restored goes on only in a new pass, and any other in the present one.
        is_restored = loader._next_iter_state_dict is not None or loader._iter_for_state_dict
        return next(iter(loader) if is_restored else loader._it)
