"""The checkpoints that the stock Trainer writes, file by file and with no commit."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from relume_integrations.transformers._private import has_injected_adapter

TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*", "adapter_model.*", "*/adapter_model.*")
_OPTIMIZER = ("optimizer.pt", "optimizer.bin", "optimizer_0")
_SCHEDULER = "scheduler.pt"
_GENERATORS = "rng_state*.pth"
_ARCHIVES = (*_OPTIMIZER, _SCHEDULER, _GENERATORS, "scaler.pt", "*_model*.bin")


def is_finished(path: str) -> bool:
    """The Trainer writes its state last."""
    try:
        return "global_step" in json.loads((Path(path) / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValueError, TypeError):
        return False


def problem_with(path: str) -> str:
    """Say what is torn or missing, or nothing. It reads all that has a checksum."""
    folder = Path(path)
    if not is_finished(path):
        return f"its {TRAINER_STATE} is missing or cut short"
    if not _matching(folder, *_WEIGHTS):
        return "it has no weights"
    parts = {"optimizer.pt": _OPTIMIZER, _SCHEDULER: (_SCHEDULER,), "rng_state.pth": (_GENERATORS,)}
    # With `save_only_model` it has none of them.
    missing = [name for name, patterns in parts.items() if not _matching(folder, *patterns)]
    if 0 < len(missing) < len(parts):
        return f"its {missing[0]} is missing"
    patterns = (*_ARCHIVES, "*.safetensors", "*/adapter_model.*", "*.index.json")
    for file in filter(Path.is_file, _matching(folder, *patterns)):
        try:
            _read_through(file)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError):
            return f"its {file.name!a} is damaged or cut short"
        except FileNotFoundError:
            return f"a file that its {file.name!a} names is missing"
    return ""


def lacking(path: str, ranks: int) -> str:
    """Name what a sound checkpoint does not have, and an exact resume needs."""
    folder = Path(path)
    if not is_finished(path):
        return ""
    if not _matching(folder, *_OPTIMIZER):
        return "the optimizer's state"
    names = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    return "" if all((folder / name).exists() for name in names) else "the generators of a rank"


def load_converted(model: Any, path: str) -> bool:
    """Load weights that were renamed or fused for the Hub, which the Trainer would leave out."""
    if not isinstance(model, PreTrainedModel) or has_injected_adapter(model):
        return False
    saved: set[str] = set()
    for file in Path(path).glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved.update(tensors.keys())
    if saved <= model.state_dict().keys():
        return False
    model.load_state_dict(type(model).from_pretrained(path, dtype=model.dtype).state_dict())
    return True


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _read_through(file: Path) -> None:
    if file.name.endswith(".index.json"):
        for shard in set(json.loads(file.read_bytes())["weight_map"].values()):
            (file.parent / shard).stat()
    elif file.suffix == ".safetensors":
        with safe_open(file, "pt"):
            pass
    else:
        with zipfile.ZipFile(file) as archive:
            # torch can be told to write no checksums.
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile
