"""Each message on the troubleshooting page is provoked, compared with its heading, and mended."""

import builtins
import contextlib
import dataclasses
import os
import re
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, StepLR
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
from exact_trees import damage
from manual_pages import ROOT
from relume_pickle import Pickled
from relume_tools import rehearse
from thread_ranks import Job
from torch_support import launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")

PAGE = (ROOT / "docs/how-to/troubleshooting.md").read_text()
ENTRIES = dict(re.findall(r"^### ([^\n]+)\n\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S))
CASES = {}


class Entry:
    def __init__(self, heading):
        self.heading, self.text = heading, ENTRIES[heading]

    @contextlib.contextmanager
    def provoked(self, words=None):
        """Expect the class that the entry begins with, and its heading or other words of it."""
        assert words is None or words in self.text
        name = self.text.split("`")[1]
        kind = getattr(relume, name, None) or getattr(builtins, name)
        pattern = ".*".join(map(re.escape, (words or self.heading).split("...")))
        with (pytest.warns if issubclass(kind, Warning) else pytest.raises)(kind, match=pattern):
            yield

    def options(self, *spellings):
        """Give keyword arguments, which the entry must spell just so."""
        assert all(f"`{spelling}`" in self.text for spelling in spellings)
        return eval(f"dict({', '.join(spellings)})")


def case(words):
    """Register a function as the proof of the entry whose heading has these words."""
    [heading] = [heading for heading in ENTRIES if words in heading]
    return lambda function: CASES.setdefault(heading, function)


@pytest.mark.parametrize("heading", ENTRIES)
def test_an_entry_is_true(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    CASES[heading](Entry(heading))


def net(**widths):
    model = nn.Sequential()
    for name, width in (widths or {"body": 4, "head": 4}).items():
        model.add_module(name, nn.Linear(4, width))
    return model


def training(model=None, kind=torch.optim.AdamW, **options):
    model = model or net()
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(2, 4)).square().mean().backward()
    state["optimizer"].step()
    return state


def saved(state):
    relume.save("saved", state, overwrite=True)
    return state


def restore(target, **options):
    return relume.restore("saved", target, **options)


def same(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def run_with(*steps, **options):
    with relume.Run("run", **options) as run:
        for step in steps:
            run.save(step, {"w": torch.full((4,), float(step))})
    return relume.Run("run")


def blank():
    return {"w": torch.zeros(4)}


@case("the saved shape")
def another_shape(entry):
    old = saved(train(training()))["model"]
    new = training(net(body=4, head=6))
    with entry.provoked():
        restore(new)
    restore(new, **entry.options('keep=["**/head/**"]'))
    assert same(new["model"].body, old.body)
    assert new["model"].head.weight not in new["optimizer"].state
    restore(new, **entry.options('grow=["model/head"]'))
    assert torch.equal(new["model"].head.weight[:4], old.head.weight)
    assert new["optimizer"].state[new["model"].head.weight]["exp_avg"].shape == (6, 4)


@case("missing from")
def missing_keys(entry):
    old = saved({"model": net(body=4)})["model"]
    with entry.provoked():
        restore({"model": net()})
    new = restore({"model": net()}, **entry.options('keep=["model/head"]'))["model"]
    assert same(new.body, old.body)

    old = saved({"model": net(body=4, fc=4)})["model"]
    restore({"model": new}, **entry.options('sources={"model/head": "model/fc"}'))
    assert same(new, old)

    old = net()
    torch.save({"model": old.state_dict(prefix="module.")}, "old.pt")
    with entry.provoked():
        relume.restore("old.pt", {"model": new})
    relume.restore("old.pt", {"model": new}, **entry.options('sources={"model": "model/module"}'))
    assert same(new, old)


@case("in the checkpoint, but")
def unexpected_keys(entry):
    old, new = saved({"model": net()})["model"], net(body=4)
    with entry.provoked():
        restore({"model": new})
    restore({"model": new}, **entry.options('unexpected="ignore"'))
    assert same(new.body, old.body)


@case("the saved dtype")
def another_dtype(entry):
    old, new = saved({"model": net()})["model"], net().bfloat16()
    with entry.provoked():
        restore({"model": new})
    restore({"model": new}, **entry.options("cast=True"))
    assert same(new, old.bfloat16())


@case("frozen now")
def another_trainable_set(entry):
    saved({"model": net()})
    frozen = {"model": net().requires_grad_(False)}
    with entry.provoked():
        restore(frozen)
    restore(frozen, **entry.options("check_trainable=False"))
    assert not frozen["model"].head.weight.requires_grad
    restore(frozen, **entry.options('check_trainable="saved"'))
    assert frozen["model"].head.weight.requires_grad
    saved({"model": net().requires_grad_(False)})
    with entry.provoked("trainable now, but frozen when saved"):
        restore({"model": net()})


@case("it is tied")
def a_new_tie(entry):
    old, new = saved({"model": net()})["model"], net()
    new.head.weight = new.body.weight
    with entry.provoked():
        restore({"model": new})
    choice = 'sources={"model/head.weight": "model/body.weight"}'
    restore({"model": new}, **entry.options(choice, 'unexpected="ignore"'))
    assert torch.equal(new.head.weight, old.body.weight)


@case("were tied")
def a_lost_tie(entry):
    def tied():
        model = net()
        model.head.weight = model.body.weight
        return training(model)

    old, new = saved(train(tied())), training()
    with entry.provoked():
        restore(new)
    assert restore(tied())["optimizer"].state
    restore(new, **entry.options('keep=["optimizer"]'))
    assert same(new["model"].head, old["model"].head)


@case("are not persistent")
def a_buffer_on_the_meta_device(entry):
    def make_model():
        model = net()
        model.register_buffer("frequencies", torch.ones(4), persistent=False)
        return model

    old = saved({"model": make_model()})["model"]
    with torch.device("meta"):
        new = make_model()
    with entry.provoked():
        restore({"model": new})
    assert same(new, old) and new.frequencies.is_meta
    new.frequencies = torch.ones(4)
    restore({"model": new})


@case("omitted from")
def another_base(entry):
    old, new = net(), net()
    for model in (old, new):
        model.body.requires_grad_(False)
    relume.save("saved", {"model": old}, omit=["model/body"])
    with entry.provoked():
        restore({"model": new})
    new.body.load_state_dict(old.body.state_dict())
    assert same(restore({"model": new})["model"], old)


@case("matches nothing")
def a_wrong_pattern(entry):
    state = saved({"model": net()})
    with entry.provoked():
        restore(state, **entry.options('keep=["head"]'))
    restore(state, **entry.options('keep=["model/head"]'))


@case("build the same optimizer")
def another_optimizer(entry):
    old, new = saved(train(training())), training(kind=torch.optim.SGD)
    with entry.provoked():
        restore(new)
    restore(new, **entry.options('keep=["optimizer"]'))
    assert same(new["model"], old["model"])


@case("it was saved with ... parameter groups")
def other_groups(entry):
    def grouped(*names):
        model = net()
        groups = [[p for n, p in model.named_parameters() if name in n] for name in names]
        return {"model": model, "optimizer": torch.optim.AdamW([{"params": g} for g in groups])}

    old, new = saved(train(training())), grouped("weight", "bias")
    with entry.provoked():
        restore(new)
    restore(new, **entry.options('keep=["optimizer"]'))
    assert same(new["model"], old["model"])
    saved(new)
    with entry.provoked("parameters have changed group"):
        restore(grouped("body", "head"))


@case("is in no model")
def an_optimizer_alone(entry):
    state = training()
    with entry.provoked():
        saved({"optimizer": state["optimizer"]})
    state["model"].head = nn.Linear(4, 2)
    with entry.provoked():
        saved(state)
    saved(training(state["model"]))


@case("build the same scheduler")
def another_scheduler(entry):
    old, new = training(lr=1.0), training(lr=0.5)
    old["scheduler"] = StepLR(old["optimizer"], 10)
    new["scheduler"] = ExponentialLR(new["optimizer"], 0.5)
    saved(train(old))
    with entry.provoked():
        restore(new)
    restore(new, **entry.options('keep=["scheduler", "optimizer/param_groups/*/*lr"]'))
    train(new)["scheduler"].step()
    assert new["optimizer"].param_groups[0]["lr"] == 0.25


@case("keep= spares")
def a_rate_that_the_scheduler_overwrites(entry):
    def scheduled(rate):
        state = training(lr=rate)
        return state | {"scheduler": LambdaLR(state["optimizer"], lambda step: 0.5)}

    saved(train(scheduled(1.0)))
    with entry.provoked():
        restore(scheduled(0.5), keep=["optimizer/param_groups/*/lr"])
    both = entry.options('keep=["scheduler", "optimizer/param_groups/*/*lr"]')
    new = restore(scheduled(0.5), **both)
    train(new)["scheduler"].step()
    assert new["optimizer"].param_groups[0]["lr"] == 0.25


@case("the file names no")
def an_optimizer_by_position(entry):
    torch.save({name: item.state_dict() for name, item in train(training()).items()}, "old.pt")
    with entry.provoked():
        saved(relume.restore("old.pt", training()))
    assert restore(training())["optimizer"].state


class Tally:
    def __init__(self, count=0):
        self.count = count


@dataclasses.dataclass
class Knob:
    value: float = 1.0


@case("which relume cannot")
def an_unknown_object(entry):
    class Saving(Tally):
        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    with entry.provoked():
        saved({"tally": Tally(3)})
    saved({"a": Knob(3), "b": Saving(3), "c": Pickled(Fraction(3))})
    new = restore({"a": Knob(), "b": Saving(), "c": Pickled(None)}, **entry.options("trust=True"))
    assert new["a"].value == new["b"].count == new["c"].value == 3


@case("a DataLoader")
def a_plain_loader(entry):
    with entry.provoked():
        saved({"loader": DataLoader(range(8))})
    loader = StatefulDataLoader(range(8))
    next(iter(loader))
    saved({"loader": loader})
    assert next(iter(restore({"loader": StatefulDataLoader(range(8))})["loader"])) == 1


@case("save before unscale")
def a_scaler_in_mid_step(entry):
    scaler = torch.amp.GradScaler("cpu")
    state = training() | {"scaler": scaler}
    scaler.scale(state["model"](torch.ones(4)).sum()).backward()
    scaler.step(state["optimizer"])
    with entry.provoked():
        saved(state)
    scaler.update()
    saved(state)


@case("has a shape but")
def an_abstract_array(entry):
    saved({"model": net()})
    with torch.device("meta"):
        state = {"model": net()}
    with entry.provoked():
        saved(state)
    saved(restore(state))


@case("has been deleted")
def a_donated_array(entry):
    import jax

    old = saved({"w": jax.numpy.ones(4)})
    stepped = jax.jit(lambda state: {"w": state["w"] + 1}, donate_argnums=0)(old)
    with entry.provoked():
        saved(old)
    restored = restore(dict(saved(stepped)), **entry.options("donate=True"))
    with entry.provoked():
        saved(stepped)
    assert saved(restored)["w"][0] == 2


@case("omit= leaves out")
def nothing_known_to_be_frozen(entry):
    state = {"model": {"base": np.ones(4), "lora": np.ones(2)}}
    with entry.provoked():
        relume.save("saved", state, omit=["model"])
    relume.save("saved", state, omit=["model"], **entry.options('trainable=["model/lora"]'))
    with relume.open("saved") as checkpoint:
        assert [path for path, leaf in checkpoint.leaves.items() if leaf.omitted] == ["model/base"]


@case("already holds a checkpoint")
def a_path_that_is_taken(entry):
    saved({"step": 1})
    with entry.provoked():
        relume.save("saved", {"step": 2})
    relume.save("saved", {"step": 2}, **entry.options("overwrite=True"))
    assert relume.load("saved") == {"step": 2}


@case("already holds step")
def a_step_that_is_taken(entry):
    with run_with(1, 2) as run:
        with entry.provoked():
            run.save(1, blank())
        start, state = run.resume(blank())
        run.save(start + 1, state)
        run.rewind(1)
        run.save(2, state)
    assert run.steps() == [1, 2]


@case("holds items")
def a_dropped_item(entry):
    with relume.Run("run") as run:
        run.save(1, blank() | {"ema": torch.ones(4)})
        with entry.provoked():
            run.resume(blank())
        assert run.resume(blank(), **entry.options('unexpected="ignore"'))[0] == 1


@case("is one checkpoint")
def a_step_for_a_run(entry):
    with run_with(100, 200) as run:
        with entry.provoked(), relume.Run(run.path(100)) as wrong:
            wrong.resume(blank())
        assert run.resume(blank(), step=100)[1]["w"][0] == 100


@case("holds checkpoints")
def loose_files(entry):
    Path("run").mkdir()
    torch.save({"w": torch.ones(4)}, "run/model_500.pt")
    with relume.Run("run") as run:
        with entry.provoked():
            run.resume(blank())
        run.save(500, relume.restore("run/model_500.pt", blank()))
        assert run.resume(blank())[0] == 500


@case("may have diverged")
def a_loss_that_is_nan(entry):
    with entry.provoked(), relume.Run("run", keep_last=1) as run:
        for step, loss in enumerate([0.5, np.nan, np.nan], 1):
            run.save(step, blank(), metrics={"loss": loss})
    with relume.Run("run") as run:
        run.rewind(1)
        assert run.resume(blank())[0] == 1


@case("omitted, but changed")
def a_base_that_changes(entry):
    state = {"model": net().requires_grad_(False)}
    with relume.Run("run", background=False) as run:
        run.save(1, state, omit=["model"])
        state["model"].body.weight += 1
        with entry.provoked():
            run.save(2, state, omit=["model"])
        run.save(2, state)
        assert same(run.resume({"model": net().requires_grad_(False)})[1]["model"], state["model"])


@case("have data and no")
def a_partial_copy(entry):
    run_with(1, 2)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.json"))
    with relume.Run("copy") as run:
        with entry.provoked():
            run.resume(blank())
        shutil.copytree("run", "copy", dirs_exist_ok=True)
        assert run.resume(blank())[0] == 2


@case("a newer job")
def two_jobs(entry):
    with relume.Run("run", background=False) as old, relume.Run("run", background=False) as new:
        old.save(1, old.resume(blank())[1])
        new.save(2, new.resume(blank())[1])
        with entry.provoked():
            old.save(3, blank())
        new.save(3, blank())


@case("there is no checkpoint")
def a_wrong_path(entry):
    with entry.provoked():
        relume.restore("run", blank())
    with relume.Run("run") as run:
        assert run.resume(blank())[0] == 0


@case("is damaged")
def a_flipped_bit(entry):
    state = saved({"w": torch.rand(4), "other": torch.rand(4)})
    shutil.copytree("saved", "original")
    damage("saved", state["w"].numpy())
    with entry.provoked():
        restore(blank())
    assert torch.equal(restore({"other": torch.zeros(4)})["other"], state["other"])
    shutil.copytree("original", "saved", dirs_exist_ok=True)
    assert torch.equal(restore(blank())["w"], state["w"])


@case("resume skips")
def a_damaged_step(entry):
    with run_with(1, 2) as run:
        damage(run.path(2), torch.full((4,), 2.0).numpy())
        with entry.provoked():
            assert run.resume(blank())[0] == 1
        run.save(2, blank())
        assert run.latest() == 2


@case("is sound")
def only_damaged_steps(entry):
    with run_with(1) as run:
        shutil.copytree(run.path(1), "backup")
        damage(run.path(1), torch.ones(4).numpy())
        with pytest.warns(UserWarning, match="skips"), entry.provoked():
            run.resume(blank())
        shutil.copytree("backup", run.path(1), dirs_exist_ok=True)
        assert run.resume(blank())[0] == 1


@case("is a Git LFS")
def a_pointer(entry):
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 99", ""]
    Path("model.safetensors").write_text("\n".join(lines))
    with entry.provoked():
        relume.load("model.safetensors")


@case("trust")
def a_pickled_object(entry):
    saved({"ratio": Pickled(Fraction(1, 3))})
    with entry.provoked():
        restore({"ratio": Pickled(None)})
    new = restore({"ratio": Pickled(None)}, **entry.options("trust=True"))
    assert new["ratio"].value == Fraction(1, 3)


@case("has format version")
def a_later_version(entry):
    saved(blank())
    manifest = Path("saved/manifest.json")
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99', 1))
    with entry.provoked():
        restore(blank())


@case("install relume")
def a_missing_extra(entry):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorflow", None)
        with entry.provoked():
            relume.save("saved", blank(), format="tf")


@case("the number of ranks")
def fewer_ranks(entry):
    def save(rank, group):
        generator = torch.Generator().manual_seed(rank)
        relume.save("saved", {"w": torch.ones(4), "rng": generator}, group=group)

    Job(2).run(save)
    target = blank() | {"rng": torch.Generator().manual_seed(7)}
    with entry.provoked():
        restore(target)
    restore(target, **entry.options('on_resize={"rng": "keep"}'))
    assert target["w"][0] == 1 and target["rng"].initial_seed() == 7


def save_on_rank_0(rank, group):
    if rank == 0:
        relume.save("saved", blank(), group=group)


@case("did not join")
def a_call_on_one_rank(entry):
    with entry.provoked():
        Job(2).run(save_on_rank_0, timeout=0.1)
    relume.save("alone", blank(), **entry.options("group=False"))
    Job(2).run(lambda rank, group: relume.save("together", blank(), group=group))


@case("every rank must")
def a_path_for_each_rank(entry):
    with entry.provoked():
        Job(2).run(lambda rank, group: relume.save(f"at-{rank}", blank(), group=group))
    Job(2).run(lambda rank, group: relume.save("one-name", blank(), group=group))


def save_to_each_ranks_disk(folder):
    """One path leads to another folder on each rank, as a local disk does on each machine."""
    (disk := folder / f"disk-{torch.distributed.get_rank()}").mkdir()
    with contextlib.chdir(disk), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os.path, "realpath", os.fspath)
        with pytest.raises(relume.Error) as caught:
            relume.save("/proc/self/cwd/saved", blank() | {"rank": relume.PerRank(torch.ones(4))})
    relume.save(folder / "shared", blank())
    return caught.value


@case("do not share")
def a_disk_for_each_rank(entry):
    errors = launch(2, save_to_each_ranks_disk, Path.cwd())
    with entry.provoked():
        raise errors[0]
    assert list(relume.load("shared")) == ["w"]


class Counting(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        if as_buffer:
            self.register_buffer("calls", torch.tensor(0))
        else:
            self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs * self.calls


@case("had other values")
def a_plain_attribute(entry):
    def round_trip(as_buffer):
        model = Counting(as_buffer)
        model(torch.ones(1))
        saved({"model": model})
        return restore({"model": Counting(as_buffer)})["model"]

    with entry.provoked():
        round_trip(as_buffer=False)
    assert round_trip(as_buffer=True).calls == 1


@case("are not restored")
def a_changed_setting(entry):
    saved({"model": nn.Dropout(0.1)})
    state = {"model": nn.Dropout(0.2)}
    with entry.provoked():
        restore(state)
    assert restore(saved(state))["model"].p == 0.2


@case("its functions read")
def a_variable_behind_a_lambda(entry):
    def scheduled(knob):
        state = training()
        return state | {"scheduler": LambdaLR(state["optimizer"], lambda step: knob.value)}

    saved(scheduled(Knob(0.5)))
    with entry.provoked():
        saved(restore(scheduled(Knob())))
    restore(scheduled(Knob()))

    old, new = Knob(0.5), Knob()
    saved(scheduled(old) | {"knob": old})
    restore(scheduled(new) | {"knob": new})
    assert new.value == 0.5


@case("the checkpoint lacks the")
def a_new_attribute(entry):
    saved({"knob": Knob(0.5)})
    knob = Knob()
    knob.turns = 3
    with entry.provoked():
        restore({"knob": knob})
    assert (knob.value, knob.turns) == (0.5, 3)
    restore(saved({"knob": knob}))


@case("forgets its order")
def a_forgetful_sampler(entry):
    def round_trip(**options):
        loader = StatefulDataLoader(range(8), **options)
        batches = iter(loader)
        next(batches)
        saved({"loader": loader})
        resumed = restore({"loader": StatefulDataLoader(range(8), **options)})["loader"]
        return list(resumed) == list(batches)

    with entry.provoked():
        round_trip(sampler=RandomSampler(range(8)))
    assert round_trip(**entry.options("shuffle=True"))


def provoke_and_keep_a_loader(entry, old, new):
    next(iter(old))
    saved({"loader": old, "step": 1})
    with entry.provoked():
        restore({"loader": new, "step": 0})
    assert restore({"loader": new, "step": 0}, **entry.options('keep=["loader"]'))["step"] == 1


@case("in mid-epoch over")
def other_data(entry):
    loaders = (StatefulDataLoader(range(size), shuffle=True) for size in (8, 9))
    provoke_and_keep_a_loader(entry, *loaders)


@case("with its data split")
def another_split(entry):
    samplers = (DistributedSampler(range(8), num_replicas=ranks, rank=0) for ranks in (2, 4))
    loaders = (StatefulDataLoader(range(8), sampler=sampler) for sampler in samplers)
    provoke_and_keep_a_loader(entry, *loaders)


@case("it was saved with ... workers")
def other_workers(entry):
    loaders = (StatefulDataLoader(range(8), num_workers=count) for count in (0, 1))
    provoke_and_keep_a_loader(entry, *loaders)


@case("The loss differs")
def no_generators(entry):
    result = rehearse(training, train, steps=1)
    assert not result.ok and "RNG()" in str(result)
    assert rehearse(lambda: training() | {"rng": relume.RNG()}, train, steps=1).ok


@case("It starts from")
def nothing_to_resume(entry):
    with relume.Run("run") as run:
        assert run.resume(blank())[0] == 0
        assert not any(map(run.due, range(1, 100)))
    saved({"step": 5})
    assert restore({"step": 0})["step"] == 5


@case("The last steps")
def a_last_step_that_is_not_due(entry):
    with relume.Run("run", every=10) as run:
        assert [step for step in range(1, 26) if run.due(step)] == [10, 20]


@case("A new learning rate")
def the_saved_rate(entry):
    saved(training(lr=0.1))
    assert restore(training(lr=0.5))["optimizer"].param_groups[0]["lr"] == 0.1


@case("A save hangs")
def an_absent_rank(entry):
    assert "rank 1 did not join" in str(Job(2).errors(save_on_rank_0, timeout=0.1)[0])


@case("The disk fills")
def no_retention(entry):
    assert run_with(1, 2, 3, 4).steps() == [1, 2, 3, 4]
    assert run_with(5, **entry.options("keep_last=3")).steps() == [3, 4, 5]
