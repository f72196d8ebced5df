"""A pickled OmegaConf config, which Hydra's users save beside their weights."""

from typing import Any


def plain(fields: Any) -> Any:
    """Give a node of a config as the dict, list or value that it stands for, and others as is."""
    if getattr(fields, "kind", "").startswith("omegaconf."):
        return fields.get("_content", fields.get("_val", fields))
    return fields
