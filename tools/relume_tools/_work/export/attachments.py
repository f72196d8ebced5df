"""Finds the files that go with a model's weights: its config, its tokenizer and the like."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import relume
from relume.plugin import Location

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_USUAL_NAMES = re.compile(
    r"(\w+_)?config\.json|tokenizer\.\w+|(special_tokens_map|added_tokens|normalizer)\.json"
    r"|vocab\.\w+|merges\.txt|chat_template\.\w+|[\w.]+\.(model|spm|tiktoken)"
)
_LIBRARIES = {"model_type": "transformers", "_class_name": "diffusers"}
"""By a key that each one's config has. Many programs call their own settings `config.json`."""


@dataclass(frozen=True)
class Attachments:
    """The files for one export, by name."""

    files: dict[str, bytes]
    is_asked_for: bool
    """Whether the user named or attached a config, which does not merely lie near by."""

    def settings(self, name: str) -> dict[str, Any]:
        try:
            settings = json.loads(self.files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise relume.CorruptError(f"{name} is not valid JSON: {error}") from error
        return settings if isinstance(settings, dict) else {}

    @property
    def library(self) -> str | None:
        try:
            config = self.settings(CONFIG)
        except relume.CorruptError:
            return None
        return next((name for key, name in _LIBRARIES.items() if key in config), None)


def gather(checkpoint: relume.Checkpoint, near: Iterable[str], named: str | None) -> Attachments:
    """Take the attached ones, and those in the folder that is `named`, or else in those `near`."""
    attached = dict(checkpoint.files)
    if named is None:
        is_asked_for = CONFIG in attached or ADAPTER_CONFIG in attached
        lying = {k: v for folder in near for k, v in _usual_files(Location(folder)).items()}
        return Attachments(lying | attached, is_asked_for)
    files = attached | _usual_files(Location(named))
    found = Attachments(files, is_asked_for=True)
    if not Location(named).names or not (found.library or ADAPTER_CONFIG in files):
        raise relume.NotFoundError(
            f"{named} is no folder with a {CONFIG} of transformers or diffusers, nor with an "
            f"{ADAPTER_CONFIG}; write one with save_pretrained"
        )
    return found


def _usual_files(folder: Location) -> dict[str, bytes]:
    files = {name: folder / name for name in folder.names if _USUAL_NAMES.fullmatch(name)}
    return {name: file.read() for name, file in files.items() if file.size() is not None}
