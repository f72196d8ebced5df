import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest

from relume.plugin import parts_of

RNG = random.Random(0)


@dataclass(slots=True)
class Slotted:
    rng: object

    def draw(self):
        return self.rng.random()


class UsesGlobal:
    def __getitem__(self, index):
        return RNG.random()


def closing_over(rng):
    return lambda: rng.random()


HOLDERS = {
    "x.steps[1].rng": SimpleNamespace(steps=[None, SimpleNamespace(rng=RNG)]),
    "x['image'].rng": {"image": Slotted(RNG)},
    "x[1]": {"a": 1, object(): RNG},
    "x.keywords['rng']": partial(print, rng=RNG),
    "x.__self__.rng": Slotted(RNG).draw,
    "x.rng": closing_over(RNG),
    "x.defaults[0]": lambda rng=RNG: rng,
    "x.RNG": UsesGlobal(),
    "x[0].RNG": [lambda: RNG.random()],
    "x[1].rng": [[[[RNG]]], Slotted(RNG)],
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_part_has_the_shortest_name_that_leads_to_it(name):
    assert [key for key, part in parts_of(HOLDERS[name], "x").items() if part is RNG] == [name]


def test_it_stops_at_cycles_at_examples_and_at_the_model():
    data = SimpleNamespace(rows=[[index] for index in range(10_000)], model=Slotted(RNG))
    data.itself = data
    parts = parts_of(data, "x")
    assert list(parts) == ["x", "x.rows", *(f"x.rows[{index}]" for index in range(32))]
