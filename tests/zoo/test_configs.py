"""OmegaConf's configs and pydantic's models, alone and as Lightning's hyperparameters."""

import dataclasses
import enum
import logging
from pathlib import Path

import pydantic
import pytest
from omegaconf import DictConfig, ListConfig, OmegaConf

import relume

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


@dataclasses.dataclass
class Schedule:
    phase: Phase = Phase.WARMUP
    steps: int = 1
    drops: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Settings:
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    folder: Path = Path("runs")


def restored(path, saved, target, **options):
    relume.save(path, {"config": saved})
    return relume.restore(path, {"config": target}, **options)["config"]


RAW = {"opt": {"rate": 0.1, "same": "${.rate}"}, "later": "???", "layers": [{"n": 1}], 3: None}


def test_a_config_takes_the_saved_items_in_place_and_keeps_its_flags(path):
    target = OmegaConf.create({"opt": {"rate": 0.5, "gone": 1}, "layers": [1, 2]})
    OmegaConf.set_readonly(target, True)
    OmegaConf.set_struct(target, True)
    inner = target.opt
    assert restored(path, OmegaConf.create(RAW), target) is target
    assert OmegaConf.to_container(target) == RAW == relume.load(path)["config"]
    assert inner.same == 0.1 and OmegaConf.is_readonly(inner) and OmegaConf.is_struct(target)


@pytest.mark.parametrize(("raw", "kind"), [(RAW, DictConfig), ([1, {"a": 2}], ListConfig)])
def test_a_config_is_made_where_the_target_has_none(path, raw, kind):
    saved = OmegaConf.create(raw)
    OmegaConf.set_readonly(saved, True)
    config = restored(path, saved, None)
    assert type(config) is kind and OmegaConf.to_container(config) == raw
    assert OmegaConf.is_readonly(config)


def test_a_part_of_a_config_is_saved_with_what_it_refers_to(path):
    whole = OmegaConf.create({"width": 8, "model": {"width": "${width}"}})
    assert restored(path, whole.model, None).width == 8


def test_keep_names_a_part_of_a_config(path):
    target = OmegaConf.create({"opt": {"rate": 0.5}})
    restored(path, OmegaConf.create(RAW), target, keep=["config/opt/rate"])
    assert target.opt.same == 0.5


def test_a_structured_config_keeps_its_types(path):
    saved = Settings(Schedule(Phase.DECAY, 7, [3]), Path("elsewhere"))
    config = restored(path, OmegaConf.structured(saved), OmegaConf.structured(Settings))
    assert OmegaConf.to_object(config) == saved


def test_a_value_that_a_structured_config_refuses_is_found_by_check(path):
    relume.save(path, {"config": {"steps": "many"}})
    assert "many" in str(report := relume.check(path, {"config": OmegaConf.structured(Schedule)}))
    assert not report.ok


class Layer(pydantic.BaseModel, frozen=True):
    width: int

    @pydantic.field_validator("width")
    @classmethod
    def double(cls, width):
        return 2 * width


class Config(pydantic.BaseModel, extra="allow"):
    layers: list[Layer] = []
    phase: Phase = Phase.WARMUP
    rate: float = 0.1
    _seen: int = 0


@pytest.mark.parametrize("make", [lambda: Config(rate=1, layers=[Layer(width=9)]), lambda: None])
def test_a_model_comes_back_whole_and_is_not_validated_twice(path, make):
    saved = Config(layers=[Layer(width=1), Layer(width=2)], phase=Phase.DECAY, note="extra")
    saved._seen = 7
    target = make()
    config = restored(path, saved, target)
    assert config == saved and config.model_fields_set == saved.model_fields_set
    assert target is None or config is target


def test_a_frozen_model_is_replaced(path):
    target = Layer(width=0)
    assert restored(path, Layer(width=3), target).width == 6 and target.width == 0


def test_fields_that_came_or_went_are_named(path):
    with pytest.warns(relume.InexactWarning) as told:
        assert restored(path, {"depth": 1}, Layer(width=3)).width == 6
    assert "lacks the fields ['width']" in str(told[0].message)
    assert "no fields ['depth']" in str(told[1].message)


def test_a_private_attribute_that_cannot_be_stored_stays_the_targets(path):
    saved, target = Config(rate=2), Config()
    saved._seen = target._seen = log = logging.getLogger("x")
    with pytest.warns(relume.InexactWarning, match="config/_seen is left out"):
        assert restored(path, saved, target).rate == 2 and target._seen is log


def test_lightning_resumes_and_reloads_with_a_config_for_hyperparameters(tmp_path):
    import lightning
    import torch
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from relume_integrations.lightning import RelumeCheckpointIO

    class Regression(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.line(batch).abs().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.opt.same)

    def train(steps, resumed=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=steps,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            plugins=[LightningEnvironment(), RelumeCheckpointIO()],
        )
        model = Regression(OmegaConf.create({"opt": RAW["opt"]}))
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1)), ckpt_path=resumed)
        return trainer

    train(1).save_checkpoint(path := tmp_path / "last.ckpt")
    assert train(3, path).global_step == 3
    loaded = RelumeCheckpointIO().load_checkpoint(path)
    assert loaded["hparams_type"] is type(loaded["hyper_parameters"]) is DictConfig
    assert loaded["hyper_parameters"].opt.same == 0.1
