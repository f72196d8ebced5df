"""State behind the functions that an object holds, which stay the target's."""

import dataclasses
import itertools
import random
from functools import partial

import numpy as np
import pytest

import relume

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass
class Heat:
    value: float = 1.0
    unread: int = 0

    def cool(self):
        self.value = self.next()

    def next(self):
        return self.value / 2


@dataclasses.dataclass
class Holder:
    def holding(self, function):
        self.function = function
        return self


def counting():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


def over(value, use):
    return lambda: use(value)


def by_key():
    options = {"heat": 1.0, "folder": object()}
    return lambda: options.update(heat=options["heat"] / 2)


STATEFUL = {
    "method": lambda: Heat().cool,
    "partial": lambda: partial(Heat.cool, Heat()),
    "list of them": lambda: [Heat().cool],
    "variable": counting,
    "key": by_key,
    "array": lambda: over(np.zeros(2), lambda array: array.fill(1)),
    "numpy": lambda: np.random.default_rng(0).random,
    "python": lambda: random.Random(0).random,
    "count": lambda: over(itertools.count(), next),
    "iterator": lambda: over(iter([1, 2]), next),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_behind_a_function_is_named_once_it_has_changed(path, name):
    def make():
        return {"holder": Holder().holding(STATEFUL[name]())}

    relume.save(path, state := make())
    relume.restore(path, make())
    function = state["holder"].function
    (function[0] if isinstance(function, list) else function)()
    relume.save(path, state, overwrite=True)
    with pytest.warns(relume.InexactWarning, match="holder: its functions read .*: function"):
        relume.restore(path, make())


def test_the_advice_works(path):
    def make():
        return {"holder": Holder().holding((heat := Heat()).cool), "heat": heat}

    (state := make())["holder"].function()
    relume.save(path, state)
    assert relume.restore(path, make())["holder"].function.__self__.value == 0.5


def test_what_a_function_cannot_change_or_never_reads_is_not_named(path):
    def make(number):
        log, heat = [number], Heat(unread=number)
        functions = [partial(pow, number), heat.cool, lambda: log.append(1), random.random]
        return Holder().holding(functions)

    relume.save(path, make(1))
    random.random()
    relume.restore(path, make(2))


@pytest.mark.parametrize("hold", [str, lambda text: [text]], ids=["alone", "in a list"])
def test_a_string_behind_a_function_is_compared_and_not_stored(path, hold):
    relume.save(path, Holder().holding(over(hold("hf_secret"), len)))
    assert not any(b"secret" in file.read_bytes() for file in path.iterdir())
    with pytest.warns(relume.InexactWarning, match="function.value was"):
        relume.restore(path, Holder().holding(over(hold("hf_other"), len)))
