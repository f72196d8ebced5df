"""Other libraries' modules: adapters, quantised weights, metrics and averages."""

from importlib.util import find_spec
from runpy import run_path

import torch
from torch import nn

import relume
from zoo_cases import Case


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))


def training(model, kind=torch.optim.AdamW, **others):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = kind(trained, 0.01)
    return {"model": model, "optimizer": optimizer, "rng": relume.RNG(), **others}


def train(state):
    state["optimizer"].zero_grad()
    output = state["model"](torch.randn(8, 64))
    output.square().mean().backward()
    state["optimizer"].step()
    return output.detach()


def step(state):
    train(state)


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["0"], lora_dropout=0.1, **options)
    return training(get_peft_model(model, config))


def make_qlora(nested):
    from bitsandbytes.nn import Linear4bit

    model = network()
    model[0] = Linear4bit(64, 64, compress_statistics=nested, quant_type="nf4").to("cpu")
    model.is_loaded_in_4bit = True
    return with_lora(model)


def make_int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = network()
    quantize_(model[0], Int8WeightOnlyConfig())
    return training(model)


def make_int8_training():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := network(), int8_weight_only_quantized_training())
    return training(model, torch.optim.Adam)


def make_metrics(inside):
    import torchmetrics as tm

    metrics = {
        "scores": tm.MetricCollection(
            [kind("multiclass", num_classes=3) for kind in (tm.Accuracy, tm.Recall, tm.AUROC)]
        ),
        "window": tm.wrappers.Running(tm.SumMetric(), window=3),
        "range": tm.MinMaxMetric(tm.MeanMetric()),
    }
    if not inside:
        return training(network(), **metrics)
    model = network()
    for name, metric in metrics.items():
        model[0].add_module(name, metric)
    return training(model)


def step_metrics(state):
    output = train(state)
    metrics = dict(state["model"][0].named_children()) or state
    metrics["scores"].update(output, torch.arange(8) % 3)
    metrics["window"].update(output.sum())
    metrics["range"].update(output.sum())
    metrics["range"].compute()


def make_diffusers_ema():
    from diffusers.training_utils import EMAModel

    model = network()
    return training(model, ema=EMAModel(model.parameters(), use_ema_warmup=True))


def step_diffusers_ema(state):
    train(state)
    state["ema"].step(state["model"].parameters())


def make_timm_ema():
    # The package itself imports torchvision, which the averages do not need.
    (folder,) = find_spec("timm").submodule_search_locations
    averages = run_path(f"{folder}/utils/model_ema.py")
    model = network()
    return training(model, ema=averages["ModelEmaV3"](model, decay=0.9))


def step_timm_ema(state):
    train(state)
    state["ema"].update(state["model"])


CASES = [
    Case("peft", "LoRA", lambda: with_lora(network()), step),
    Case("peft", "DoRA", lambda: with_lora(network(), use_dora=True), step),
    Case("bitsandbytes", "`Linear4bit` under LoRA", lambda: make_qlora(nested=False), step),
    Case("bitsandbytes", "`Linear4bit` with nested scales", lambda: make_qlora(nested=True), step),
    Case("torchao", "frozen int8 weights", make_int8_weights, step),
    Case("torchao", "int8 weights in training", make_int8_training, step),
    Case("torchmetrics", "collections and wrappers", lambda: make_metrics(False), step_metrics),
    Case("torchmetrics", "metrics inside a model", lambda: make_metrics(True), step_metrics),
    Case("diffusers", "`EMAModel`", make_diffusers_ema, step_diffusers_ema),
    Case("timm", "`ModelEmaV3`", make_timm_ema, step_timm_ema),
]
