import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
from loader_runs import inexact_points

pytestmark = pytest.mark.filterwarnings(
    "error::relume.InexactWarning", "ignore:'set_vital' is deprecated", "ignore:.*fork"
)
INSIDE, LAST_BATCH, BETWEEN = 1, 3, 4
POINTS = [INSIDE, LAST_BATCH, BETWEEN]


class Augmented:
    def __init__(self, draw):
        self.draw, self.transforms = draw, [{"generator": np.random.default_rng(0)}]

    @property
    def generator(self):
        return self.transforms[0]["generator"]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.draw(self, index)


class Saving(Augmented):
    def state_dict(self):
        return {"torch": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"])


DRAWS = {
    "torch": lambda data, index: torch.rand(()),
    "python": lambda data, index: random.random(),
    "numpy": lambda data, index: np.random.rand(),
    "own": lambda data, index: data.generator.random(),
    "by index": lambda data, index: np.random.default_rng(index).random(),
    "seeded": lambda data, index: random.seed(index) or random.random(),
}


def warned_of(path, data, points=POINTS, **options):
    return inexact_points(path, lambda: StatefulDataLoader(data(), **options), points=points)


@pytest.mark.parametrize("how", ["torch", "python", "numpy", "own"])
def test_draws_in_workers_are_warned_of_only_where_they_are_lost(path, how):
    points = POINTS if how == "torch" else [INSIDE]
    assert warned_of(path, lambda: Augmented(DRAWS[how]), points, num_workers=1) == [INSIDE]


def test_persistent_workers_lose_theirs_between_epochs_too(path):
    options = {"num_workers": 1, "persistent_workers": True}
    assert warned_of(path, lambda: Augmented(DRAWS["torch"]), **options) == POINTS


def test_the_advice_works_and_the_loader_keeps_its_functions(path):
    def loader():
        options = {"worker_init_fn": torch.manual_seed, "collate_fn": tuple}
        return StatefulDataLoader(Augmented(DRAWS["by index"]), num_workers=1, **options)

    next(batches := iter(saved := loader()))
    relume.save(path, saved)
    assert list(restored := relume.restore(path, loader())) == list(batches)
    assert (restored.worker_init_fn, restored.collate_fn) == (torch.manual_seed, tuple)


def test_a_dataset_may_save_its_workers_generators(path):
    assert warned_of(path, lambda: Saving(DRAWS["torch"]), [INSIDE], num_workers=1) == []


class Counting(Augmented):
    def state_dict(self):
        return {"count": 0}

    def load_state_dict(self, state):
        pass


class SavingItsOwn(Augmented):
    def state_dict(self):
        return self.generator.bit_generator.state

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state


@pytest.mark.parametrize(
    ("data", "how", "workers", "warned"),
    [
        (Counting, "numpy", 1, [INSIDE]),
        (Counting, "own", 1, [INSIDE]),
        (Counting, "own", 0, [INSIDE]),
        (Saving, "python", 1, [INSIDE]),
        (SavingItsOwn, "own", 1, []),
        (SavingItsOwn, "own", 0, []),
        (Counting, "seeded", 1, []),
    ],
)
def test_a_dataset_answers_only_for_what_it_saves_or_seeds(path, data, how, workers, warned):
    assert warned_of(path, lambda: data(DRAWS[how]), [INSIDE], num_workers=workers) == warned


def test_with_no_workers_only_a_generator_that_is_used_and_not_in_the_state_is_warned_of(path):
    assert warned_of(path, lambda: Subset(Augmented(DRAWS["own"]), range(3))) == POINTS
    assert warned_of(path, lambda: Augmented(DRAWS["torch"])) == []

    def build():
        data = Augmented(DRAWS["own"])
        return {"loader": StatefulDataLoader(data), "generator": data.generator}

    next(batches := iter((saved := build())["loader"]))
    relume.save(path, saved, overwrite=True)
    assert list(relume.restore(path, build())["loader"]) == list(batches)
