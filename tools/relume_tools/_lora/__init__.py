"""LoRA adapters in Flax's style and in PEFT's."""

from relume_tools._lora._export import export_lora
from relume_tools._lora._fuse import fuse_lora
from relume_tools._lora._split import merge_lora, split_lora

__all__ = ["export_lora", "fuse_lora", "merge_lora", "split_lora"]
