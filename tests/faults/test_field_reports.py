"""Ways in which other tools have failed their users, with the real frameworks."""

import os

import numpy as np
import pytest

import relume
from clean_process import in_clean_process
from thread_ranks import Job


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("pending", [False, True])
def test_a_stepped_adam_fills_a_fresh_one_with_or_without_a_gradient_pending(torch, path, pending):
    def make(backward):
        model = torch.nn.Linear(3, 2)
        if backward:
            model(torch.ones(3)).sum().backward()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved = make(backward=True)
    saved["optimizer"].step()
    saved["optimizer"].zero_grad(set_to_none=not pending)
    relume.save(path, saved)
    found = relume.restore(path, make(backward=pending))["optimizer"].state_dict()["state"]
    torch.testing.assert_close(found, saved["optimizer"].state_dict()["state"], rtol=0, atol=0)
    assert [slots["step"] for slots in found.values()] == [1, 1]


def test_a_lora_run_that_resumes_with_its_base_unfrozen_is_refused(torch, path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("base", "lora")})
    model.base.requires_grad_(False)
    relume.save(path, {"model": model})
    with pytest.raises(relume.ContractError, match=r"model/base\.weight, model/base\.bias"):
        relume.restore(path, {"model": model.requires_grad_()})


@pytest.mark.parametrize("held", ["embed.weight", "head.weight"])
def test_a_file_with_one_name_of_a_tied_weight_fills_both(torch, tmp_path, held):
    from safetensors.torch import save_file

    save_file({held: torch.ones(4, 2)}, tmp_path / "model.safetensors")
    model = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(4, 2), "head": torch.nn.Linear(2, 4, bias=False)}
    )
    model.head.weight = model.embed.weight
    relume.restore(tmp_path / "model.safetensors", model)
    assert model.head.weight is model.embed.weight and model.head.weight.eq(1).all()


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_two_ranks_stopped_in_their_second_epoch_get_the_same_remaining_batches(torch, path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(rank):
        sampler = torch.utils.data.DistributedSampler(range(64), 2, rank, shuffle=True)
        return {"loader": StatefulDataLoader(range(64), 4, sampler=sampler), "epoch": 0}

    def batches(state):
        for state["epoch"] in range(state["epoch"], 3):  # noqa: B020
            state["loader"].sampler.set_epoch(state["epoch"])
            yield from (batch.tolist() for batch in state["loader"])

    def stop_and_resume(rank, group):
        stream = batches(state := make(rank))
        before = [next(stream) for _ in range(8 + 3)]
        relume.save(path, state, group=group)
        return [*before, *batches(relume.restore(path, make(rank), group=group))]

    assert Job(2).run(stop_and_resume) == [[*batches(make(rank))] for rank in range(2)]


def save_on_64_devices(path):
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=64", JAX_PLATFORMS="cpu")
    import jax

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (8, 8)), ("a", "b"))
    sharding = jax.NamedSharding(mesh, jax.P("a", "b"))
    relume.save(path, {"w": jax.device_put(np.arange(256, dtype="f4").reshape(16, 16), sharding)})


def test_what_was_saved_on_64_devices_is_read_onto_the_one_device_of_the_target(path):
    jax = pytest.importorskip("jax")
    in_clean_process(save_on_64_devices, path)
    assert relume.open(path).leaves["w"].shards == 64
    device = jax.devices()[-1]
    restored = relume.restore(path, {"w": jax.device_put(np.zeros((16, 16), "f4"), device)})["w"]
    assert restored.devices() == {device}
    assert np.array_equal(restored, np.arange(256).reshape(16, 16))
