"""Objects that give and take their own state: what is checked, and what is listed as unchecked."""

import dataclasses
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest

import relume
from toy_framework import Model, Stateful, parameter

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass(frozen=True)
class Counter:
    count: int

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        return Counter(state["count"])


class Copying(Stateful):
    def load_state_dict(self, state):
        for name, values in state.items():
            self.state[name][...] = values


class Cursor:
    def __init__(self, position):
        self.position = position

    def get_state(self):
        return str(self.position).encode()

    def set_state(self, state):
        self.position = int(state)


def test_the_new_object_that_a_load_gives_is_used(path):
    relume.save(path, {"a": Counter(7), "b": (SimpleNamespace(inner=Counter(8)),)})
    state = relume.restore(path, {"a": Counter(0), "b": (SimpleNamespace(inner=Counter(0)),)})
    assert (state["a"], state["b"][0].inner) == (Counter(7), Counter(8))


def test_keys_that_a_load_passed_over_are_named(path):
    class Lax(Stateful):
        def load_state_dict(self, state):
            return SimpleNamespace(missing_keys=[], unexpected_keys=list(state))

    relume.save(path, {"item": Lax({"scale": 2})})
    with pytest.warns(relume.InexactWarning) as told:
        relume.restore(path, {"item": Lax()})
    assert "item: its load_state_dict reports the unexpected keys scale" in str(told[0].message)


class Forgetful(Stateful):
    def load_state_dict(self, state):
        self.state["taken"] = state.pop("taken")


@pytest.mark.parametrize(
    ("saved", "own"),
    [(7, 0), ([1.5], []), (np.ones(2), np.zeros(2)), (np.ones(2), None), ({"a": np.ones(2)}, {})],
    ids=["number", "list", "array", "array for none", "new entry"],
)
def test_what_a_load_ignores_is_named(path, saved, own):
    relume.save(path, {"item": Stateful({"taken": 7, "rest": saved, "same": float("nan")})})

    def target(kind):
        return {"item": kind({"taken": 0, "rest": own, "same": float("nan")})}

    with pytest.warns(relume.InexactWarning, match="item: its own load did not take rest(/a)?, to"):
        relume.restore(path, target(Forgetful))
    relume.restore(path, target(Forgetful), keep=["item/rest"])
    relume.restore(path, target(Stateful))


class Deferring:
    """It takes up its position when it next starts, counts its restarts, and renames old keys."""

    def __init__(self):
        self.position, self.skip, self.restarts, self.rate = 0, None, 0, 0.0

    def state_dict(self):
        return {name: getattr(self, name) for name in ("position", "restarts", "rate")} | {
            "version": 2
        }

    def load_state_dict(self, state):
        self.skip, self.restarts, self.rate = state["position"], state["restarts"] + 1, state["lr"]


def test_a_load_may_defer_convert_or_change_what_it_gets(path):
    relume.save(path, Stateful({"position": 5, "restarts": 3, "lr": 0.5, "version": 1}))
    assert vars(relume.restore(path, Deferring())) == {
        "position": 0,
        "skip": 5,
        "restarts": 4,
        "rate": 0.5,
    }


class Replay:
    def __init__(self):
        self.items, self.count, self.generator = [], 0, np.random.default_rng(0)
        self.size, self.last, self.order = None, 0, random.Random()

    def add(self, item):
        self.items.append(item)
        self.count += 1
        self.last = self.generator.random()
        self.order.seed(self.last)
        if self.size is None:
            self.size = 4
        return self

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def test_what_a_state_dict_leaves_out_is_named(path):
    class Whole(Replay):
        def state_dict(self):
            return super().state_dict() | {"count": self.count}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.count = state["count"]

    with pytest.warns(relume.InexactWarning) as told:
        relume.save(path, {"item": Replay().add(1)})
    assert [str(each.message).partition(",")[0] for each in told] == [
        f"item: its state_dict leaves out '{name}'" for name in ("count", "generator")
    ]
    whole = Whole().add(1)
    relume.save(path, {"item": whole, "generator": whole.generator}, overwrite=True)


def test_get_state_and_set_state_serve_too(path):
    relume.save(path, {"item": Cursor(7)})
    assert relume.restore(path, {"item": Cursor(0)})["item"].position == 7


def test_methods_of_those_names_that_mean_something_else_are_refused(path):
    class Machine(Cursor):
        def get_state(self, name):
            return name

    with pytest.raises(relume.UnsupportedError, match="item"):
        relume.save(path, {"item": Machine(0)})


@pytest.mark.parametrize(
    ("own", "problem"),
    [(parameter([0.0]), r"item/w: the saved shape"), (parameter([0.0, 0.0], False), "frozen now")],
)
def test_a_parameter_is_checked(path, own, problem):
    def holder_of(w):
        holder = Stateful({"w": w})
        holder.model = Model(w=w)
        return holder

    relume.save(path, {"item": holder_of(parameter([1.0, 1.0]))})
    with pytest.raises(relume.ContractError, match=problem) as refusal:
        relume.restore(path, {"item": holder_of(own)})
    assert not refusal.value.modified


def test_a_parameter_that_the_checkpoint_lacks_is_named(path):
    relume.save(path, {"item": Stateful({"n": 1})})
    report = relume.check(path, {"item": Stateful({"w": parameter([0.0])})})
    assert report.unchecked == ["item/w"] and "lacks the parameters item/w" in str(report)


def test_an_array_with_no_like_in_the_target_is_unchecked_and_may_grow(path):
    relume.save(path, {"item": Stateful(dict.fromkeys(["same", "grown", "new"], np.ones(3)))})
    target = {"item": Stateful({"same": np.zeros(3), "grown": np.zeros(1)})}
    report = relume.check(path, target)
    assert report.ok and report.unchecked == ["item/grown", "item/new"]
    assert relume.restore(path, target)["item"].state["grown"].shape == (3,)


def test_an_array_that_is_broadcast_into_is_named(path):
    relume.save(path, {"item": Copying({"w": np.ones(1)})})
    with pytest.warns(relume.InexactWarning, match="item/w did not take the saved shape"):
        relume.restore(path, {"item": Copying({"w": np.zeros(3)})})


def test_an_error_from_the_targets_state_dict_is_told(path):
    class Unused(Stateful):
        def state_dict(self):
            return {"n": self.state["n"]}

    relume.save(path, {"item": Unused({"n": 1})})
    assert relume.check(path, {"item": Unused()}).unchecked == ["item"]
    with pytest.warns(relume.InexactWarning, match=r"item: .*KeyError\('n'\)"):
        assert relume.restore(path, {"item": Unused()})["item"].state == {"n": 1}


def test_an_object_in_another_tools_file_does_not_become_a_dict_in_silence(tmp_path):
    (file := tmp_path / "other.pkl").write_bytes(pickle.dumps({"cursor": Cursor(7)}))
    with pytest.warns(relume.InexactWarning, match="cursor: .*dict of its fields.*trust=True"):
        relume.restore(file, Stateful())
    assert relume.restore(file, Stateful(), trust=True).state["cursor"].position == 7


def test_an_omitted_parameter_stays_and_is_compared(path):
    def make(base, n):
        return {"item": Stateful({"base": parameter([base], False), "n": n})}

    relume.save(path, make(1.0, 7), omit=["item"])
    state = relume.restore(path, make(1.0, 0))["item"].state
    assert (state["base"].values, state["n"]) == (1, 7)
    assert "load the same base" in str(relume.check(path, make(2.0, 0)))


def test_an_inherited_load_may_give_an_object_of_its_own_class(path):
    class Base(int):
        def state_dict(self):
            return {"count": int(self)}

        def load_state_dict(self, state):
            return Base(state["count"])

    class Derived(Base):
        pass

    relume.save(path, Derived(7))
    assert relume.restore(path, Derived(0)) == 7


def test_a_generator_with_another_algorithm_gives_its_own_state(path):
    class Stepping(random.Random):
        position = 0

        def getstate(self):
            return self.position

        def setstate(self, state):
            self.position = state

    (saved := Stepping()).setstate(5)
    relume.save(path, saved)
    assert relume.restore(path, Stepping()).position == 5


def test_a_new_array_is_column_major_if_the_saved_one_was(path):
    rows = np.arange(6.0).reshape(2, 3)
    relume.save(path, {"rows": rows, "columns": np.asfortranarray(rows)})
    made = relume.restore(path, {"rows": None, "columns": None})
    assert made["rows"].flags.c_contiguous and made["columns"].flags.f_contiguous
    assert made["columns"].tolist() == rows.tolist()
