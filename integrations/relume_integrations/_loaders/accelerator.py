"""An `Accelerator` with all that it has prepared, and a `Fabric`, as items of a state.

Accelerate has no public list of what it has prepared, so this module reads five private ones.
"""

from typing import Any

from relume import RNG, ContractError, UnsupportedError
from relume.plugin import Branch, Fields, Scope
from relume_torch import Gradients

_LISTS = {
    "models": "_models",
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "loaders": "_dataloaders",
    "objects": "_custom_objects",
}
_OWN_CHECKPOINTS = ("DEEPSPEED", "MEGATRON_LM")


def describe_accelerator(accelerator: Any) -> Branch:
    if (engine := accelerator.distributed_type.name) in _OWN_CHECKPOINTS:
        raise UnsupportedError(f"{engine} keeps its state out of reach; use its own checkpoints")
    if missing := [name for name in _LISTS.values() if not hasattr(accelerator, name)]:
        raise UnsupportedError(
            f"this version of Accelerate has no Accelerator.{missing[0]}; install "
            "relume[accelerate], or put what it prepared in the state one by one"
        )

    def content(scope: Scope) -> Fields:
        fields = Fields(
            (name, Fields(enumerate(getattr(accelerator, held)))) for name, held in _LISTS.items()
        )
        fields["gradients"] = Fields(enumerate(map(Gradients, fields["models"].values())))
        if accelerator.scaler is not None:
            fields["scaler"] = accelerator.scaler
        return Fields(fields, accumulation=_describe_accumulation(accelerator), rng=RNG())

    return Branch(content, lambda restored: accelerator)


def _describe_accumulation(accelerator: Any) -> Branch:
    window = accelerator.gradient_accumulation_steps

    def content(scope: Scope) -> dict[str, Any]:
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        if saved and saved["window"] != window and not saved["sync_gradients"]:
            raise ContractError(
                f"it was saved inside a window of {saved['window']} batches, and "
                f"gradient_accumulation_steps is now {window}; resume with {saved['window']}"
            )
        is_synced = accelerator.sync_gradients
        return {"step": accelerator.step, "window": window, "sync_gradients": is_synced}

    def rebuild(saved: dict[str, Any]) -> None:
        # A window ends at each multiple of its length, so a new length needs a new count.
        accelerator.step = saved["step"] if saved["window"] == window else 0
        accelerator.sync_gradients = saved["sync_gradients"]

    return Branch(content, rebuild)


def describe_fabric(fabric: Any) -> Branch:
    """Describe what a Fabric itself holds. It keeps no list of what it has set up."""
    if type(fabric.strategy).__name__ == "DeepSpeedStrategy":
        raise UnsupportedError("DeepSpeed keeps its state out of reach; use its own checkpoints")

    def content(scope: Scope) -> Fields:
        fields = Fields(rng=RNG())
        if (scaler := getattr(fabric.strategy.precision, "scaler", None)) is not None:
            fields["scaler"] = scaler
        return fields

    return Branch(content, lambda restored: fabric)
