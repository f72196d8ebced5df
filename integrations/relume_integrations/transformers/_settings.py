"""The small files that `save_pretrained` and the Trainer put beside the weights."""

import os
from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.trainer import TRAINING_ARGS_NAME

from relume_integrations.transformers._private import is_remote_code
from relume_integrations.transformers._weights import adapter_folders, is_peft_model


def write_settings(trainer: Any, model: Any, folder: str) -> None:
    if adapters := adapter_folders(model):
        for adapter, inside in adapters.items():
            _write_adapter_config(model, adapter, os.path.join(folder, inside))
    elif isinstance(model, PreTrainedModel):
        _write_config(model, folder)
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(folder)
    torch.save(trainer.args, os.path.join(folder, TRAINING_ARGS_NAME))


def _write_config(model: Any, folder: str) -> None:
    config = deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if is_remote_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _write_adapter_config(model: Any, adapter: str, folder: str) -> None:
    config = deepcopy(model.peft_config[adapter])
    base = model.get_base_model() if is_peft_model(model) else model
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    # With no task, `AutoPeftModel` needs the class of the base.
    kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else kind)
