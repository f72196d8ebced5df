from pathlib import Path

import pytest
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel

import relume
from command_fixtures import ok, run  # noqa: F401
from torch_support import bits

# ruff: noqa: F811


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)


@pytest.mark.parametrize("options", [[], ["--max-shard-size", "10KB"]])
@pytest.mark.parametrize("is_partly_frozen", [False, True])
def test_diffusers_loads_the_export_of_its_ema(ok, options, is_partly_frozen):
    def training(model):
        model.conv_in.requires_grad_(not is_partly_frozen)
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    model, ema = unet(0), EMAModel(training(unet(1)))
    training(model)
    model.save_config("settings")
    files = {"config.json": Path("settings/config.json")}
    relume.save("a", {"unet": model, "ema": ema}, files=files)
    ok("export", "a", "own", "--no-ema", *options)
    assert bits(UNet2DModel.from_pretrained("own")) == bits(model)
    ok("export", "a", "averaged", *options)
    ema.copy_to(training(model))
    assert bits(UNet2DModel.from_pretrained("averaged")) == bits(model)
    assert bits(relume.restore("averaged", unet(2))) == bits(model)


def test_the_ema_of_another_model_is_refused(run):
    relume.save("a", {"unet": unet(0), "ema": EMAModel(unet(1).mid_block.parameters())})
    assert "--no-ema" in run("export", "a", "b").refusal()
