"""All use of what is private in transformers."""

import inspect
import re
from typing import Any, Protocol

import torch
import transformers
from transformers import Trainer

from relume import UnsupportedError

HOOKS = {
    "_save_checkpoint": ["model", "trial"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_scaler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
}
"""The private methods of `Trainer` that are replaced or called, and their parameters."""


def require_hooks() -> None:
    moved = [name for name, parameters in HOOKS.items() if _parameters_of(name) != parameters]
    if moved:
        raise UnsupportedError(
            f"the Trainer of transformers {transformers.__version__} lacks or has changed "
            f"{', '.join(moved)}; install the version that relume[transformers] asks for"
        )


def _parameters_of(name: str) -> list[str] | None:
    method = getattr(Trainer, name, None)
    return list(inspect.signature(method).parameters)[1:] if method else None


class Checkpointing(Protocol):
    """What the hooks hand over to. A `load` gives False if the Trainer's own code must do it."""

    is_saving: bool

    def save(self) -> None: ...
    def write_settings(self, folder: str) -> None: ...
    def load_model(self, folder: str) -> bool: ...
    def load_training(self) -> bool: ...
    def load_generators(self) -> bool: ...
    def load_best_model(self) -> bool: ...
    @property
    def resumes_own(self) -> bool: ...


class Hooks(Trainer):  # type: ignore[misc]
    """Hands the Trainer's saving and loading over, for as long as `train` runs."""

    _relume: Checkpointing | None = None

    @property
    def _relume_is_saving(self) -> bool:
        return self._relume is not None and self._relume.is_saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._relume:
            self._relume.save()
        else:
            super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._relume and self._relume.is_saving and output_dir:
            self._relume.write_settings(output_dir)
        else:
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._relume_is_saving:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._relume_is_saving:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._relume_is_saving:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (self._relume and self._relume.load_model(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (self._relume and self._relume.load_training()):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not (self._relume and self._relume.resumes_own):
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not (self._relume and self._relume.load_generators()):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if not (self._relume and self._relume.load_best_model()):
            super()._load_best_model()


def push_to_hub(trainer: Hooks, checkpoint: str) -> None:
    trainer._push_from_checkpoint(checkpoint)


def run_savers(trainer: Hooks, folder: str) -> None:
    """Call all that a subclass may have overridden to put files of its own in a checkpoint."""
    if _overriders(trainer, "_save") or _overriders(trainer, "save_model"):
        trainer.save_model(folder, _internal_call=True)
    else:
        # Under FSDP, `save_model` would first gather all the weights.
        trainer._save(folder)
    if not trainer.args.save_only_model:
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)


def acts_after_saving(trainer: Hooks) -> bool:
    """Say whether a subclass may expect the folder to be there. TRL only writes a model card."""
    overriders = _overriders(trainer, "_save_checkpoint")
    return any(not kind.__module__.startswith("trl.") for kind in overriders)


def acts_after_loading_model(trainer: Hooks) -> bool:
    return bool(_overriders(trainer, "_load_from_checkpoint"))


def _overriders(trainer: Hooks, method: str) -> list[type]:
    order = type(trainer).__mro__
    return [kind for kind in order[: order.index(Hooks)] if method in vars(kind)]


def kept_evaluation_loaders(trainer: Any) -> dict[str, Any]:
    """With persistent workers, the Trainer keeps each loader that it has evaluated with."""
    return dict(getattr(trainer, "_eval_dataloaders", {}))


def keep_evaluation_loader(trainer: Any, name: str) -> Any:
    """Make one of those again, if this run has its data."""
    data = trainer.eval_dataset
    if isinstance(data, dict):
        return trainer.get_eval_dataloader(name) if name in data else None
    return None if data is None else trainer.get_eval_dataloader()


def has_injected_adapter(model: Any) -> bool:
    """`model.add_adapter` gives a transformers model an adapter, with no `PeftModel` around it."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def is_remote_code(model: Any) -> bool:
    return getattr(model, "_auto_class", None) is not None


def tied_on_loading(model: torch.nn.Module, names: list[str]) -> set[str]:
    """Give those of the weights that `from_pretrained` ties to another, and need not read."""
    patterns = [
        f"{prefix}.{pattern}" if prefix else pattern
        for prefix, module in model.named_modules()
        for pattern in getattr(module, "_tied_weights_keys", None) or ()
    ]
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def in_hub_format(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo the renaming and fusing that transformers 5 does as it loads."""
    if transformers.__version__.startswith("4."):
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(weights)))
