"""Configs that change as the run goes on."""

from datetime import date, timedelta

import numpy as np

from zoo_cases import Case


def make_omegaconf():
    from omegaconf import OmegaConf

    config = OmegaConf.create({"opt": {"rate": 0.5, "shown": "${.rate}"}, "drops": []})
    return {"config": config, "w": np.ones(2)}


def step_omegaconf(state):
    config = state["config"]
    state["w"] -= config.opt.shown * state["w"]
    config.drops.append(config.opt.rate)
    config.opt.rate /= 2


def make_pydantic():
    from pydantic import BaseModel

    class Drop(BaseModel, frozen=True):
        rate: float

    class Config(BaseModel):
        last: Drop = Drop(rate=0.5)
        day: date = date(2024, 1, 1)
        _steps: int = 0

    return {"config": Config(), "w": np.ones(2)}


def step_pydantic(state):
    config = state["config"]
    config._steps += 1
    config.day += timedelta(1)
    state["w"] -= config.last.rate * state["w"] / config._steps
    config.last = type(config.last)(rate=config.last.rate / 2)


CASES = [
    Case("OmegaConf", "`DictConfig`, with an interpolation", make_omegaconf, step_omegaconf),
    Case("pydantic", "`BaseModel`, nested, frozen and private", make_pydantic, step_pydantic),
]
