"""For Lightning: a callback that saves `fit` into a run, and a plugin for its own checkpoints."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy

import relume
from relume.plugin import Location
from relume_integrations._lightning.bypass import watch_saves
from relume_integrations._lightning.fit import OWN_ITEMS, Fit
from relume_integrations._lightning.modules import load_module

__all__ = ["RelumeCheckpointIO", "RunCallback", "load_module"]

_Path = str | os.PathLike[str]
_MODULE_VERSIONS = "relume.module_versions"
_CONFIG_CLASSES = "relume.config_classes"
_HYPERPARAMETER_CLASSES = ("hparams_type", "datamodule_hparams_type")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class RunCallback(Callback):  # type: ignore[misc]
    """Resumes `fit` from a run's newest checkpoint, and saves the steps that the run says are due.

    A checkpoint's step is `trainer.global_step`, and its metrics are those logged at that step.
    After SIGTERM or SIGUSR1 it saves at the next optimizer step, and `fit` raises Lightning's
    `SIGTERMException`, which ends the program.

    Args:
        run: Where the checkpoints go, when they are due, and which are kept.
        every_epochs: Also save after each so many epochs. The end of `fit` is always saved.
        state: More items to save. It is restored in place.
        omit: As in `relume.save`.
        resume_options: Options of `relume.restore`, such as `on_resize`.
    """

    def __init__(
        self,
        run: relume.Run,
        *,
        every_epochs: int | None = 1,
        state: dict[str, Any] | None = None,
        omit: Iterable[str] = (),
        resume_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if every_epochs is not None and every_epochs < 1:
            raise ValueError(f"every_epochs must be None, or 1 or more, not {every_epochs}")
        self._state = {} if state is None else state
        if taken := OWN_ITEMS & self._state.keys():
            raise ValueError(f"the callback saves {min(taken)!r} itself; use another name in state")
        self._run, self._every_epochs = run, every_epochs
        self._omit = [omit] if isinstance(omit, str) else list(omit)
        self._resume_options = dict(resume_options or {})
        self._fit: Fit | None = None

    def __getstate__(self) -> object:
        raise relume.UnsupportedError(
            "a Run cannot be sent to another process; use strategy='ddp', and not 'ddp_spawn'"
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Attach to the trainer as `fit` begins. It does nothing in other stages."""
        if stage != "fit" or trainer.fast_dev_run:
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise relume.UnsupportedError(
                "DeepSpeed keeps its state out of reach; use its own checkpoints"
            )
        self._fit = Fit(
            trainer,
            self._run,
            callback=self,
            every_epochs=self._every_epochs,
            state=self._state,
            omit=self._omit,
            resume_options=self._resume_options,
        )
        # This starts to listen for signals before any loader starts its workers.
        self._run.stop_requested()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Detach from the trainer."""
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Detach from the trainer, since an error has ended `fit`."""
        self._release()

    def _release(self) -> None:
        if self._fit:
            self._fit.release()
            self._fit = None


class RelumeCheckpointIO(plugins.CheckpointIO):  # type: ignore[misc]
    """Writes each checkpoint as a folder, atomically and with checksums, and without pickle.

    Lightning saves on one rank and loads on each, so every call here acts alone.

    Args:
        trust: Allow code that a checkpoint names to run, as `weights_only=False` also does.
    """

    def __init__(self, *, trust: bool = False) -> None:
        super().__init__()
        self._trust = trust
        self._saves = 0
        watch_saves(RelumeCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _Path, storage_options: object = None
    ) -> None:
        """Write Lightning's checkpoint, in place of any at the path, and check that it loads."""
        self._saves += 1
        if storage_options is not None:
            raise relume.UnsupportedError(
                "storage_options is not supported; configure the store through fsspec"
            )
        # Modules read this attribute of a state dict to tell which release of them wrote it.
        if versions := getattr(checkpoint.get("state_dict"), "_metadata", None):
            checkpoint = checkpoint | {_MODULE_VERSIONS: versions}
        checkpoint = _with_classes_named(checkpoint)
        _save(Location(path), checkpoint)
        # Try the load now, so that a value which it would refuse shows before a crash needs it.
        needed = {key: None for key in checkpoint if key not in _HYPERPARAMETERS}
        report = relume.check(path, needed, trust=True, group=False)
        if not report:
            raise relume.UnsupportedError(
                f"{path} was saved, but Lightning could not resume from it. Put state dicts in a "
                f"checkpoint, and not the objects that they come from:\n{report}"
            )

    def load_checkpoint(
        self, path: _Path, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint: a folder of this plugin's, or a file that Lightning itself wrote."""
        trust = self._trust if weights_only is None else not weights_only
        if (place := Location(path)).size() is not None:
            # A run that began without relume. Before 2.6, Lightning's own plugin always trusts.
            device: Any = map_location or "cpu"
            with place.open() as file:
                earlier: dict[str, Any] = torch.load(file, device, weights_only=not trust)
            return earlier
        if not isinstance(map_location, str | torch.device | None):
            raise relume.UnsupportedError(f"map_location must be one device, not {map_location!r}")
        checkpoint = _load(path, trust)
        if map_location is not None:
            checkpoint = move_data_to_device(checkpoint, map_location)
        if versions := checkpoint.pop(_MODULE_VERSIONS, None):
            checkpoint["state_dict"]._metadata = versions
        return checkpoint

    def remove_checkpoint(self, path: _Path) -> None:
        """Remove a checkpoint of either kind, if it is there."""
        place = Location(path)
        if place.size() is not None or os.path.islink(path):
            place.remove()
            return
        with suppress(relume.NotFoundError):
            relume.remove(place)


def _with_classes_named(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning adds the class of an OmegaConf config, and a checkpoint holds no classes."""
    names = {
        key: kind.__name__
        for key in _HYPERPARAMETER_CLASSES
        if isinstance(kind := checkpoint.get(key), type)
    }
    if not names:
        return checkpoint
    return {key: part for key, part in checkpoint.items() if key not in names} | {
        _CONFIG_CLASSES: names
    }


def _config_classes(names: dict[str, str]) -> dict[str, type]:
    # This import also lets the restore make the configs themselves.
    from omegaconf import DictConfig, ListConfig

    return {key: ListConfig if name == "ListConfig" else DictConfig for key, name in names.items()}


def _save(place: Location, checkpoint: dict[str, Any]) -> None:
    if place.fs or place.size() is None:
        relume.save(place, checkpoint, format="relume", overwrite=True, group=False)
        return
    # A run that began without relume has a file at last.ckpt, and no rename puts a folder over a
    # file. The new checkpoint is whole before the old one goes.
    beside = Location(f"{place}.new")
    relume.save(beside, checkpoint, format="relume", overwrite=True, group=False)
    place.remove()
    place.publish(beside.path, overwrite=False)


def _load(path: _Path, trust: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"trust": trust, "group": False}
    with relume.open(path, trust=trust) as saved:
        # None takes whatever was saved in its place, with tensors where there were tensors.
        checkpoint: dict[str, Any] = dict.fromkeys(saved.record.tree)
        classes = {}
        if _CONFIG_CLASSES in checkpoint:
            classes = _config_classes(saved.read(_CONFIG_CLASSES))
            del checkpoint[_CONFIG_CLASSES]
        # A hyperparameter that cannot be rebuilt, such as a module, must not block a resume.
        as_fields = {
            key: saved.read(key)
            for key in _HYPERPARAMETERS
            if key in checkpoint and not relume.check(path, {key: None}, **options)
        }
    for key in as_fields:
        warnings.warn(
            f"{path}: each object in {key} is given as a dict of its fields",
            relume.InexactWarning,
            stacklevel=3,
        )
        del checkpoint[key]
    return {**relume.restore(path, checkpoint, **options), **as_fields, **classes}
