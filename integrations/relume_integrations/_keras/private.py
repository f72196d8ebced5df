"""The inside of a running `fit`: its callbacks, and its iterator over the data.

Keras gives a callback neither, so they are found among the local variables of `fit`.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import keras

from relume import ContractError, UnsupportedError
from relume_integrations._overrides import Overrides

Steps = Iterator[tuple[int, int, Any]]
"""For each call of the train function: its first and last batch, and where it gets its data."""

ATTRIBUTES = (
    "_enumerate_iterator",
    "_num_batches",
    "_steps_seen",
    "catch_stop_iteration",
    "data_adapter",
    "steps_per_epoch",
)


class _Epoch(int):
    """`fit` takes `model._initial_epoch or initial_epoch`, and 0 must win too."""

    def __bool__(self) -> bool:
        return True


def start_fit_at(model: Any, epoch: int | None) -> None:
    """Override the `initial_epoch` of a `fit` that has begun. None ends the override."""
    model._initial_epoch = None if epoch is None else _Epoch(epoch)


def running_fit() -> dict[str, Any]:
    """Give the local variables of the `fit` that is calling, or none under another loop."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_locals):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def callbacks_of(fit: dict[str, Any]) -> list[Any]:
    return list(getattr(fit.get("callbacks"), "callbacks", ()))


def unsynced_model(callback: Any) -> Any:
    """Give a callback's model. On JAX, `callback.model` would first assign every variable."""
    return callback._model if keras.backend.backend() == "jax" else callback.model


class Feed:
    """The iterator of one `fit` over its training data. It owns what it overrides there."""

    def __init__(self, fit: dict[str, Any]) -> None:
        self._epochs: Any = fit.get("epoch_iterator", object())
        if not all(hasattr(self._epochs, name) for name in ATTRIBUTES):
            raise UnsupportedError(
                f"this fit of Keras {keras.__version__} has no epoch_iterator that RunCallback "
                "knows, so it cannot resume inside an epoch; install relume[keras]"
            )
        self._adapter = self._epochs.data_adapter
        self._overrides = Overrides()
        self.first_epoch: int = fit["initial_epoch"]
        self.data = fit["x"]

    def release(self) -> None:
        self._overrides.remove()

    @property
    def is_arrays(self) -> bool:
        return type(self._adapter).__name__ == "ArrayDataAdapter"

    @property
    def is_python_object(self) -> bool:
        return type(self._adapter).__name__ in ("PyDatasetAdapter", "TorchDataLoaderAdapter")

    @property
    def runs_across_epochs(self) -> bool:
        """Whether an epoch goes on in the pass over the data at which the last one stopped."""
        return self._epochs.steps_per_epoch not in (None, self._adapter.num_batches)

    @property
    def ends_by_running_out(self) -> bool:
        return self._epochs.steps_per_epoch is None and self._adapter.num_batches is None

    def count_epochs(self, epochs: int) -> None:
        """Move on the number from which Keras shuffles arrays and a `PyDataset`."""
        if hasattr(self._adapter, "_epoch"):
            self._adapter._epoch += epochs

    def pass_over_epoch(self, *, load: bool) -> None:
        """Go through an epoch without training. Without `load`, take only its first batch.

        That begins the pass, which is when a dataset reshuffles itself.
        """
        known = self._epochs._num_batches
        with self._epochs.catch_stop_iteration():
            for first, _, batches in self._epochs._enumerate_iterator():
                if load or first == 0:
                    self._drop(batches)
                if self.ends_by_running_out:
                    raise StopIteration
        # Keras takes the place at which the data ran out for its length.
        self._epochs._num_batches = known

    def enter_next_epoch_at(self, batch: int, model: Any, then: Callable[[], None]) -> None:
        """Have the next epoch drop its first batches, and call `then` before it trains."""

        def steps(enumerate_steps: Callable[[], Steps]) -> Steps:
            self.release()
            rest = enumerate_steps()
            for _, _, batches in islice(rest, batch // self._epochs.steps_per_execution):
                try:
                    self._drop(batches)
                except StopIteration:
                    raise _too_short(batch) from None
            if self.ends_by_running_out:
                # No batch may be left, and an epoch has logs only if it calls the train function.
                self._overrides.around(model, "train_function", _idle_step(model))
                yield batch - self._epochs.steps_per_execution, batch - 1, repeat(None)
                self.release()
            then()
            yield from rest

        self._overrides.around(self._epochs, "_enumerate_iterator", steps)

    def _drop(self, batches: Any) -> None:
        """Take the data of one call of the train function. JAX gets it stacked."""
        next(batches)
        if keras.backend.backend() != "jax":
            for _ in islice(batches, self._epochs.steps_per_execution - 1):
                pass


def _idle_step(model: Any) -> Callable[..., Any]:
    logs = model.get_metrics_result()
    if keras.backend.backend() == "jax":
        return lambda train, state, data: (logs, state)
    return lambda train, data: logs


def _too_short(batch: int) -> Exception:
    return ContractError(
        f"it was saved after {batch} batches of an epoch, and the data now ends before that; use "
        "the same data"
    )
