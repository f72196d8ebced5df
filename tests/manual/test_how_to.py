"""What the how-tos advise, and their own code cannot show."""

import re
import shlex
import shutil
import warnings
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import relume
from command_fixtures import ok, run  # noqa: F401
from manual_pages import ROOT
from torch_support import launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def blocks(page, language):
    text = (ROOT / f"docs/how-to/{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def executed(code, **names):
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shell(ok):  # noqa: F811
    def shell(script):
        for program, *arguments in map(shlex.split, script.splitlines()):
            {"relume": ok, "cp": shutil.copy}[program](*arguments)

    return shell


def learn(state, inputs):
    state["model"](inputs).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def test_the_other_cases_of_a_new_head():
    make_state = executed(blocks("new-head", "python")[0])["make_state"]
    old = learn(make_state(3), torch.ones(4))
    relume.save("old", old)
    torch.save(old["model"].state_dict(), "bare.pt")
    renamed, frozen, bare = (make_state(5)["model"] for _ in range(3))
    renamed.classifier = renamed.head
    del renamed.head
    frozen.body.requires_grad_(False)

    relume.restore("old", {"model": renamed}, keep=["model/classifier"], unexpected="ignore")
    relume.restore("old", {"model": frozen}, keep=["model/head"], check_trainable=False)
    relume.restore("bare.pt", bare, keep=["head"])
    whole = relume.restore("old", make_state(5), keep=["**/head/**"])

    for model in (renamed, frozen, bare, whole["model"]):
        assert torch.equal(model.body.weight, old["model"].body.weight)
    assert set(whole["optimizer"].state) == set(whole["model"].body.parameters())


def test_a_vocabulary_shrinks_with_its_moments():
    page = executed(blocks("larger-vocabulary", "python")[0])
    names = "model/embed.weight", "model/head.weight", "model/head.bias"
    sources = {name: relume.Source(name)[:80] for name in names}
    small = relume.restore("runs/lm", page["make_state"](80), sources=sources)
    embed = small["model"].embed.weight
    assert torch.equal(embed, page["embed"][:80])
    assert torch.equal(small["optimizer"].state[embed]["exp_avg"], page["moments"][:80])


def test_a_rate_that_is_set_at_one_step_goes_on_decaying_after_a_restart():
    def job(resume, last):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with relume.Run("run") as folder:
            exec(resume, {"run": folder, "state": state, "optimizer": optimizer})
            scheduler.step(1.0)
            folder.save(last, state)
        return optimizer.param_groups[0]["lr"]

    advice = blocks("new-learning-rate", "python")[1]
    assert [job(advice, last) for last in (3000, 3001, 3002)] == [1.0, 1e-4 / 2, 1e-4 / 4]
    assert job("run.resume(state, keep=['optimizer/param_groups/*/lr'])", 3003) == 1.0 / 2


def test_a_new_rate_in_optax():
    import jax.numpy as jnp
    import optax

    params = {"w": jnp.ones(1)}
    for name, make, keep in [
        ("plain", optax.adam, []),
        ("injected", optax.inject_hyperparams(optax.adam), ["**/hyperparams/learning_rate"]),
    ]:
        old, new = make(1.0), make(0.5)
        relume.save(name, {"opt": old.update(params, old.init(params))[1]})
        state = relume.restore(name, {"opt": new.init(params)}, keep=keep)
        assert new.update(params, state["opt"])[0]["w"].item() == pytest.approx(-0.5, rel=1e-3)


def test_a_new_rate_and_a_new_head_in_keras():
    import keras

    def make_state(classes):
        layers = [keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(classes)]
        model, optimizer = keras.Sequential(layers), keras.optimizers.SGD(1.0)
        optimizer.build(model.trainable_variables)
        return {"model": model, "optimizer": optimizer}

    relume.save("old", old := make_state(3))
    model = relume.restore("old", {"model": make_state(5)["model"]}, keep=["model/layers/1"])[
        "model"
    ]
    assert (model.get_weights()[0] == old["model"].get_weights()[0]).all()

    model, optimizer = relume.restore("old", make_state(3)).values()
    optimizer.learning_rate = 0.5
    optimizer.apply([keras.ops.ones_like(variable) for variable in model.trainable_variables])
    assert model.get_weights()[1].tolist() == [-0.5, -0.5]


def unfrozen_under_ddp(folder):
    def make_state(is_frozen):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        model[0].requires_grad_(not is_frozen)
        model = nn.parallel.DistributedDataParallel(model)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    with relume.Run(folder) as job:
        job.save(1, learn(make_state(is_frozen=True), torch.ones(2)))
        _, state = job.resume(make_state(is_frozen=False), check_trainable=False)
        job.save(2, learn(state, torch.ones(2) + dist.get_rank()))


def unfrozen_with_its_base_omitted(folder):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with relume.Run(folder) as job:
        job.save(1, learn(state, torch.ones(2)), omit=["model"])
        model.requires_grad_(True)
        job.save(2, learn(state, torch.ones(2)), omit=["model"])


@pytest.mark.filterwarnings("ignore:omit= leaves out nothing")
def test_unfreezing_under_ddp_and_with_omit(tmp_path):
    launch(2, unfrozen_under_ddp, tmp_path / "ddp")
    unfrozen_with_its_base_omitted("omit")
    for folder in ("ddp", "omit"):
        slots = relume.load(folder)["optimizer"]["state"]["model"]
        assert [slots[name]["step"] for name in ("0.weight", "1.weight")] == [1, 2]
    with relume.open("omit") as checkpoint:
        assert not checkpoint.leaves["model/0.weight"].omitted


def sharded_job(folder):
    with chdir(folder), patch.object(dist, "init_process_group"):
        page = executed(blocks("number-of-gpus", "python")[0])
    return page["start"], page["model"].weight.full_tensor().tolist()


def test_a_job_on_two_ranks_goes_on_with_three(tmp_path):
    _, unbroken = launch(2, sharded_job, tmp_path)[0]
    relume.Run("runs/fsdp").rewind(3)
    start, resumed = launch(3, sharded_job, tmp_path)[0]
    assert start == 3
    torch.testing.assert_close(resumed, unbroken, atol=1e-6, rtol=0)
    assert (
        relume.restore("runs/fsdp", {"model": nn.Linear(4, 8)})["model"].weight.tolist() == resumed
    )


def loader_state():
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = torch.utils.data.DistributedSampler(range(12), shuffle=False)
    return {"loader": StatefulDataLoader(range(12), sampler=sampler), "epoch": 0}


def save_loaders(folder):
    state = loader_state()
    for index, _ in enumerate(state["loader"]):
        if index == 1:
            relume.save(folder / "middle", state)
    relume.save(folder / "end", state)


def batches_after_a_resize(folder):
    with pytest.raises(relume.ContractError, match="loader"):
        relume.restore(folder / "middle", loader_state())
    again = relume.restore(folder / "middle", loader_state(), keep=["loader"])
    following = relume.restore(folder / "end", loader_state())
    return [len(list(state["loader"])) for state in (again, following)]


def test_a_loader_on_another_number_of_ranks(tmp_path):
    launch(2, save_loaders, tmp_path)
    assert launch(1, batches_after_a_resize, tmp_path) == [[12, 12]]


@pytest.mark.filterwarnings("ignore:.*diverged")
def test_the_commands_after_a_loss_spike_print_what_the_page_shows(run, ok):  # noqa: F811
    executed(blocks("loss-spike", "python")[0])
    [console] = blocks("loss-spike", "console")
    for entry in console.split("$ relume ")[1:]:
        command, shown = entry.split("\n", 1)
        assert shown.removeprefix("...\n") in run(*command.split()).out
    ok("copy", "runs/spike/step-70", "diverged")
    ok("diff", "runs/spike/step-70", "diverged")


def test_the_commands_for_a_bucket(shell):
    with relume.Run("runs/gpt") as job:
        job.save(40, {"step": 40})
    shell(blocks("buckets", "sh")[0].replace("s3://my-bucket", f"memory://{Path.cwd().name}"))
    assert relume.load("step-40") == {"step": 40}


def test_an_exported_adapter_and_a_merged_model_give_the_tuned_logits(shell):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    page = executed(blocks("lora", "python")[0])
    shell(blocks("lora", "sh")[0])
    tokens, load = page["tokens"], AutoModelForCausalLM.from_pretrained
    expected = page["tuned"](tokens).logits
    assert not torch.allclose(load("base")(tokens).logits, expected, atol=1e-4)
    for model in (PeftModel.from_pretrained(load("base"), "adapter"), load("merged")):
        torch.testing.assert_close(model(tokens).logits, expected)


def test_an_export_loads_as_it_is_and_after_its_vocabulary_has_grown(shell):
    from transformers import AutoModelForCausalLM

    page = executed(blocks("hub", "python")[1])
    shell(blocks("hub", "sh")[0])
    exported = AutoModelForCausalLM.from_pretrained("tuned", dtype="auto")
    expected = {name: value.bfloat16() for name, value in page["tuned"].state_dict().items()}
    torch.testing.assert_close(exported.state_dict(), expected, atol=0, rtol=0)

    model = relume.restore("tuned", page["base"], cast=True)
    model.resize_token_embeddings(20, mean_resizing=False)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with relume.Run("runs/tune") as job:
        with warnings.catch_warnings(action="error", category=relume.InexactWarning):
            job.resume(state, grow=["**/embed_tokens", "**/lm_head"])
        job.save(4, state)
    model.config.save_pretrained("changed")
    shell("relume export runs/tune larger --files changed")
    head = AutoModelForCausalLM.from_pretrained("larger").lm_head.weight
    assert len(head) == 20 and torch.equal(head[:16], page["tuned"].lm_head.weight)
