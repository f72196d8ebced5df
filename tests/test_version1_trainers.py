"""A run that a trainer's integration stored goes on, in every later release, as if unbroken."""

import shutil

import pytest

import relume
from relume_integrations.lightning import load_module
from version1_objects import EXTENDED
from version1_trainers import FITS, HubModel, Module

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")

UNBROKEN = {
    "transformers": [0.0365819, 0.146202, 0.239640, 0.734863, 0.775123, 0.569920, 0.340659],
    "lightning": [0.213015, 0.488983, 0.239810, 0.742418],
    "keras": [0.0792540, 0.147672, 0.167358, 0.348524, 0.0625],
}
"""What the fits that wrote the checkpoints ended with. Another CPU may round otherwise."""


@pytest.mark.parametrize("name", FITS)
def test_a_fit_goes_on_from_the_middle_of_an_epoch(name, tmp_path):
    steps, values = FITS[name](shutil.copytree(EXTENDED / f"run-{name}", tmp_path / "run"))
    assert steps == [7, 8]
    assert values == pytest.approx(UNBROKEN[name], rel=1e-4)


def test_a_trainers_step_is_still_a_pretrained_model():
    folder = EXTENDED / "run-transformers/checkpoint-6"
    with relume.open(folder) as step:
        assert step.verify()
        assert {"config.json", "trainer_state.json", "training_args.bin"} <= step.files.keys()
        saved = step.read("model")["weight"].tolist()
    assert HubModel.from_pretrained(folder).weight.tolist() == saved != [0, 0, 0]


def test_a_lightning_module_is_made_from_its_hyperparameters():
    module = load_module(Module, EXTENDED / "run-lightning")
    saved = relume.load(EXTENDED / "run-lightning")["model"]["weight"].tolist()
    assert (module.hparams.width, module.weight.tolist()) == (3, saved)
