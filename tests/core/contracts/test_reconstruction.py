"""The order in which the contract has a restore take its steps."""

import pytest

import relume
from relume._contracts.reconstruction import reconstruct

LATER = ["load OPTIMIZER", "load STATE", "load GRADIENTS", "load RANDOM", "meet restored"]


class Script:
    """A restoration that only takes notes. `builds` gives the Builds inside each Build."""

    def __init__(self, builds, rounds_elsewhere=0, refused=None):
        self.builds, self.rounds_elsewhere, self.refused = builds, rounds_elsewhere, refused
        self.steps = []

    def first_builds(self):
        return self.builds.get("", "")

    def build(self, place):
        self.steps.append(f"build {place}")
        return self.builds.get(place, "")

    def judge(self, unbuilt):
        if self.steps[-1:] == [f"build {self.refused}"]:
            raise relume.ContractError(self.refused)
        self.steps.append("judge")
        self.rounds_elsewhere -= 1
        return bool(unbuilt) or self.rounds_elsewhere >= 0

    def load(self, stage):
        self.steps.append(f"load {stage.name}")

    def meet(self, step):
        self.steps.append(f"meet {step}")


def test_what_a_build_gives_is_judged_and_loaded_before_the_next_and_optimizers_come_last():
    reconstruct(script := Script({"": "ad", "a": "bc"}))
    rounds = [["meet loaded", f"build {place}", "judge", "load MODEL"] for place in "abcd"]
    assert script.steps == ["judge", "load MODEL", *(s for steps in rounds for s in steps), *LATER]


def test_a_rank_with_no_build_joins_the_rounds_of_the_others():
    reconstruct(script := Script({}, rounds_elsewhere=1))
    assert script.steps == ["judge", "load MODEL", "meet loaded", "judge", "load MODEL", *LATER]


def test_nothing_follows_a_refusal():
    script = Script({"": "ab"}, refused="a")
    with pytest.raises(relume.ContractError):
        reconstruct(script)
    assert script.steps[-1] == "build a"


def test_a_save_refuses_a_build_and_takes_what_the_restore_returned(path):
    relume.save(path, {"n": 3})
    target = {"n": relume.Build(lambda state, saved: 0)}
    with pytest.raises(relume.UnsupportedError, match="n is a Build; save the state that restore"):
        relume.save(path, target, overwrite=True)
    relume.save(path, relume.restore(path, target), overwrite=True)
    assert relume.load(path) == {"n": 3}
