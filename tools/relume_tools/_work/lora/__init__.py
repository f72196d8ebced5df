"""LoRA adapters in the styles of Flax, NNX, Keras and PEFT."""

from relume_tools._work.lora.export import export_lora
from relume_tools._work.lora.fuse import fuse_lora
from relume_tools._work.lora.split import merge_lora, split_lora

__all__ = ["export_lora", "fuse_lora", "merge_lora", "split_lora"]
