"""What a rehearsal names, and what it lets pass, on objects of no framework."""

import functools
import itertools
import logging
import random
import threading
import time
import uuid
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import relume
from relume_tools import rehearse


class Forgetful:
    """It saves nothing of what it holds."""

    def __init__(self, **held):
        vars(self).update(held)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def rehearse_beside_weights(make, change, **options):
    """Rehearse an object that never moves the weights."""

    def step(state):
        state["w"] += 1
        change(state["thing"])

    return rehearse(lambda: {"w": np.zeros(2), "thing": make()}, step, **options)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def tick(self):
        self.count += 1


def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1

    return tick


def numbers():
    yield from range(100)


def increment(holder, name="count"):
    setattr(holder, name, getattr(holder, name) + 1)


LOST = {
    "attribute": (lambda: SimpleNamespace(count=0), increment, "thing.x.count"),
    "ID that counts": (lambda: SimpleNamespace(id=0), lambda x: increment(x, "id"), "thing.x.id"),
    "simulated time": (lambda: SimpleNamespace(time=0), lambda x: increment(x, "time"), "x.time"),
    "slot": (Slotted, Slotted.tick, "thing.x.count"),
    "method": (lambda: Slotted().tick, lambda x: x(), "count"),
    "closure": (counter, lambda x: x(), "thing.x.count"),
    "partial": (lambda: functools.partial(increment, Slotted()), lambda x: x(), "count"),
    "array": (lambda: np.zeros(3), lambda x: np.add(x, 1, out=x), "thing.x"),
    "generator": (numbers, next, "thing.x"),
    "iterator": (lambda: iter([1] * 20), next, "thing.x"),
    "count": (itertools.count, next, "thing.x"),
    "cycle": (lambda: itertools.cycle([1, 2]), next, "thing.x"),
    "enumerate": (lambda: enumerate(itertools.repeat(0)), next, "thing.x"),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda x: x.random(), "thing.x"),
    "Python's generator": (lambda: random.Random(0), lambda x: x.random(), "thing.x"),
    "set": (set, lambda x: x.add(len(x)), "thing.x"),
    "list that grows": (list, lambda x: x.append(0), "thing.x"),
    "list that shrinks": (lambda: [0] * 20, list.pop, "thing.x"),
    "long list": (lambda: [0] * 5000, lambda x: x.__setitem__(2500, x[2500] + 1), "thing.x"),
    "window": (lambda: deque([0], 2), lambda x: x.append(min(x[-1] + 1, 3)), "thing.x"),
    "period of four": (lambda: [0], lambda x: x.append((x.pop() + 1) % 4), "thing.x"),
}


@pytest.mark.parametrize(("make", "change", "name"), LOST.values(), ids=LOST)
def test_lost_state_is_named_before_it_moves_the_weights(make, change, name):
    verdict = rehearse_beside_weights(lambda: Forgetful(x=make()), lambda thing: change(thing.x))
    assert not verdict.ok and not verdict
    assert verdict.outcome == "inexact" and name in verdict.causes[0], str(verdict)


def test_state_under_the_ids_of_objects_is_named_by_their_paths():
    def make_state():
        return {"w": np.zeros(2), "slow": Forgetful(by_id={})}

    def step(state):
        by_id, key = state["slow"].by_id, id(state["w"])
        by_id[key] = by_id.get(key, 0) + 1

    assert "slow.by_id[w] did not come back" in str(rehearse(make_state, step))


def test_state_that_step_holds_is_named():
    beside = {}

    def make_state():
        beside["average"] = np.zeros(2)
        return {"w": np.zeros(2)}

    def step(state):
        state["w"] += 1
        beside["average"] += state["w"]

    assert "step().beside.average did not come back" in str(rehearse(make_state, step))


def time_a_step(thing):
    began = time.perf_counter()
    thing.x.append(time.perf_counter() - began + random.SystemRandom().random())


HARMLESS = {
    "constant ID": (uuid.uuid4, lambda thing: None),
    "new ID": (str, lambda thing: setattr(thing, "x", uuid.uuid4().hex)),
    "timings": (list, time_a_step),
    "coarse clock": (int, lambda thing: setattr(thing, "x", int(time.time()))),
    "cache": (lambda: SimpleNamespace(cache={}), lambda t: t.x.cache.update({len(t.x.cache): 1})),
    "made on first use": (lambda: None, lambda thing: setattr(thing, "x", np.ones(3))),
    "cached function": (lambda: functools.cache(abs), lambda thing: thing.x(-1)),
    "logger": (lambda: logging.Logger("quiet"), lambda thing: thing.x.debug("step")),
    "lock": (threading.Lock, lambda thing: thing.x.locked()),
}


@pytest.mark.parametrize(("make", "change"), HARMLESS.values(), ids=HARMLESS)
def test_what_is_not_state_raises_no_alarm(make, change):
    verdict = rehearse_beside_weights(lambda: Forgetful(x=make()), change)
    assert verdict.ok, str(verdict)


def test_what_is_excused_is_still_noted():
    verdict = rehearse_beside_weights(lambda: Forgetful(cache=[]), lambda t: t.cache.append(1))
    assert verdict.ok and "thing.cache" in str(verdict)


def test_a_cache_that_moves_the_weights_is_no_cache():
    def step(state):
        state["thing"].cache.append(1)
        state["w"] += len(state["thing"].cache)

    verdict = rehearse(lambda: {"w": np.zeros(2), "thing": Forgetful(cache=[])}, step)
    assert not verdict.ok and verdict.causes[0].startswith("thing.cache"), str(verdict)


def test_times_in_the_saved_state_and_a_log_beside_it_raise_no_alarm():
    log = []

    def step(state):
        log.append(state["w"].copy())
        elapsed = state["elapsed"] + time.perf_counter()
        return {"w": state["w"] + 1, "seen": time.time(), "elapsed": elapsed}

    verdict = rehearse(lambda: {"w": np.zeros(2), "seen": 0.0, "elapsed": 0.0}, step)
    assert verdict.ok, str(verdict)


def draw(state):
    state["w"] += np.random.rand(2) + random.random()


@pytest.mark.parametrize("seeds", [False, True])
def test_global_generators_are_needed_whether_or_not_make_state_seeds(seeds):
    def make_state(**items):
        if seeds:
            np.random.seed(0)
            random.seed(0)
        return {"w": np.random.rand(2), **items}

    verdict = rehearse(make_state, draw)
    assert verdict.outcome == "inexact" and verdict.step == 5
    assert all("relume.RNG()" in cause for cause in verdict.causes) and len(verdict.causes) == 2
    assert rehearse(lambda: make_state(rng=relume.RNG()), draw).ok


def test_the_global_generators_are_left_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert rehearse(lambda: {"w": np.zeros(2), "rng": relume.RNG()}, draw).ok
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_an_import_that_draws_in_the_first_run_raises_no_alarm():
    import_library = functools.cache(random.random)

    def make_state():
        import_library()
        return {"w": np.zeros(2), "rng": relume.RNG()}

    verdict = rehearse(make_state, draw)
    assert verdict.ok, str(verdict)


def test_a_constant_that_a_new_process_would_draw_anew_is_named():
    def make_state():
        return {"w": np.zeros(2), "fixed": Forgetful(shift=np.random.rand(2)), "rng": relume.RNG()}

    def step(state):
        state["w"] += state["fixed"].shift

    verdict = rehearse(make_state, step)
    assert not verdict.ok and verdict.causes[0].startswith("fixed.shift"), str(verdict)


@pytest.mark.parametrize("start", [lambda: np.zeros(2), float], ids=["array", "number"])
def test_unrepeatable_training_is_not_called_a_bad_resume(start):
    def step(state):
        state["w"] += np.random.default_rng().random()

    verdict = rehearse(lambda: {"w": start()}, step)
    assert verdict.outcome == "unrepeatable" and "not repeatable" in str(verdict)
    assert list(verdict.differences) == ["w"]


def test_an_iterator_that_the_runs_share_is_named():
    batches = itertools.count()

    def step(state):
        state["w"] += next(batches)

    verdict = rehearse(lambda: {"w": np.zeros(2)}, step)
    assert verdict.outcome == "unrepeatable" and "step().batches" in verdict.causes[0]


def test_a_save_that_changes_the_run_is_found():
    class Draining(Forgetful):
        def state_dict(self):
            count, self.count = self.count, 0
            self.total += count
            return {"count": self.total}

        def load_state_dict(self, state):
            self.count = state["count"]

    verdict = rehearse_beside_weights(lambda: Draining(count=0, total=0), increment)
    assert not verdict.ok and "Saving changes the run" in str(verdict)


def test_a_refusal_is_reported():
    verdict = rehearse_beside_weights(object, lambda thing: None)
    assert verdict.outcome == "refused" and "thing" in str(verdict) and not verdict.ok


def test_a_warning_is_reported_whatever_the_filters():
    class Doubtful(Forgetful):
        def load_state_dict(self, state):
            warnings.warn("a part is left out", relume.InexactWarning, stacklevel=1)

    with warnings.catch_warnings(action="error"):
        verdict = rehearse_beside_weights(Doubtful, lambda thing: None)
    assert verdict.warnings == ["a part is left out"] and "a part is left out" in str(verdict)


def test_an_error_that_only_a_resumed_run_meets_is_a_finding():
    class Broken(Forgetful):
        def load_state_dict(self, state):
            del self.count

    verdict = rehearse_beside_weights(lambda: Broken(count=0), increment)
    assert verdict.outcome == "failed" and "AttributeError" in str(verdict)


def test_a_state_may_hold_a_build():
    def make_state():
        return {"w": np.zeros(2), "mean": relume.Build(lambda state, saved: np.zeros(2))}

    def step(state):
        state["mean"] += 1

    assert rehearse(make_state, step, steps=1).ok


def test_wrong_use_raises():
    with pytest.raises(TypeError, match="step gave a float"):
        rehearse(lambda: {"w": np.zeros(2)}, lambda state: 0.5)
    with pytest.raises(ValueError, match="steps is 1 or more"):
        rehearse(dict, lambda state: None, steps=0)
    with pytest.raises(ZeroDivisionError):
        rehearse(dict, lambda state: 1 / 0)
