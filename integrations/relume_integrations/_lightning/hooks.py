"""What callbacks, the data module and the checkpoint hooks give, as items of a state."""

from collections.abc import Callable
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging

from relume.plugin import Branch, Scope, Stage

_LIGHTNINGS_OWN = "lightning.pytorch."
REBUILDERS = (BaseFinetuning, StochasticWeightAveraging)
"""Lightning's callbacks that rebuild groups or schedulers from their state, in `on_fit_start`."""


def describe_state(
    give: Callable[[], object], take: Callable[[Any], object], stage: Stage = Stage.STATE
) -> Branch:
    """Describe a tree that is taken as it was saved."""
    return Branch(lambda scope: give(), take, stage, replaced=True)


def describe_callbacks(trainer: Any, only: Any = Callback) -> Branch:
    """Describe the states of all callbacks, and load those of `only` these classes."""
    callbacks = {callback.state_key: callback for callback in trainer.callbacks}

    def content(scope: Scope) -> dict[str, Any]:
        if absent := sorted((scope.saved or {}).keys() - callbacks.keys()):
            scope.warn(f"the saved state of {absent} is not used; give the Trainer those callbacks")
        states = {key: callback.state_dict() for key, callback in callbacks.items()}
        return {key: state for key, state in states.items() if state}

    def rebuild(states: dict[str, Any]) -> None:
        for key in states.keys() & callbacks.keys():
            if isinstance(callbacks[key], only):
                callbacks[key].load_state_dict(states[key])

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def describe_additions(trainer: Any) -> Branch:
    """Describe what `on_save_checkpoint` hooks add to a checkpoint, or replace in it."""
    module = trainer.lightning_module

    def overrides(hook: str) -> bool:
        return any(_overrides(owner, hook) for owner in (module, *trainer.callbacks))

    def content(scope: Scope) -> dict[str, Any]:
        if scope.restoring or not overrides("on_save_checkpoint"):
            return {}
        given = _checkpoint(trainer)
        checkpoint, weights = dict(given), dict(given["state_dict"])
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)
        if any(weights.get(key) is not part for key, part in given["state_dict"].items()):
            del given["state_dict"]
        return {key: part for key, part in checkpoint.items() if given.get(key, given) is not part}

    def rebuild(additions: dict[str, Any]) -> None:
        if overrides("on_load_checkpoint"):
            checkpoint = _checkpoint(trainer) | additions
            module.on_load_checkpoint(checkpoint)
            for callback in trainer.callbacks:
                callback.on_load_checkpoint(trainer, module, checkpoint)

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def has_start_hooks(trainer: Any, *, in_epoch: bool) -> bool:
    """Say whether anything may change the state between a resume and the first batch."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    theirs = [
        owner
        for owner in owners
        if isinstance(owner, REBUILDERS) or not type(owner).__module__.startswith(_LIGHTNINGS_OWN)
    ]
    hooks = ["on_train_start", "on_train_epoch_start"] if in_epoch else ["on_train_start"]
    return any(_overrides(owner, hook) for owner in theirs for hook in hooks)


def unfreeze_norms(module: Any) -> None:
    """`BaseFinetuning` also stops the statistics of a batch norm, and starts them as it thaws."""
    for part in module.modules():
        if getattr(part, "running_mean", None) is not None and part.affine:
            part.track_running_stats |= part.weight.requires_grad


def _checkpoint(trainer: Any) -> dict[str, Any]:
    """Give the entries of Lightning's own checkpoints that hooks go by."""
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": module.state_dict(),
        "hyper_parameters": dict(module.hparams),
    }


def _overrides(owner: object, hook: str) -> bool:
    base = Callback if isinstance(owner, Callback) else LightningModule
    return hook in vars(owner) or getattr(type(owner), hook) is not getattr(base, hook)
