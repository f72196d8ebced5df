"""`Source`, `grow=` and `check_trainable="saved"` on torch's models and optimizers."""

import warnings

import pytest
import torch
from torch import nn

import relume
from relume import ContractError, Source
from relume_torch import Gradients
from torch_support import bits, launch


class Language(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.embed, self.mix = nn.Embedding(tokens, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, tokens, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)))


def training(tokens, kind=torch.optim.Adam, steps=0, prepare=lambda model: None):
    torch.manual_seed(tokens)
    model = Language(tokens)
    prepare(model)
    state = {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}
    for _ in range(steps):
        step(state)
    return state | {"gradients": Gradients(model)}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.arange(5)).square().sum().backward()
    state["optimizer"].step()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def embedding_state(state):
    weight = state["model"].embed.weight
    slots = state["optimizer"].state[weight]
    return {"weight": whole(weight), "grad": whole(weight.grad)} | {
        name: whole(slot) for name, slot in slots.items()
    }


def assert_grown(before, after, new_rows):
    assert before.keys() == after.keys()
    for name, old in before.items():
        if old.shape[:1] == (5,):
            rest = new_rows if name == "weight" else torch.zeros(3, *old.shape[1:])
            old = torch.cat([old, rest])
        assert bits(after[name]) == bits(old), name


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("grow", ["**/embed.weight", "model/embed.weight", "model/head"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor])
def test_the_advice_for_a_larger_vocabulary_keeps_what_was_learnt(path, kind, grow, steps):
    before, after = training(5, kind, 2), training(8, kind, steps)
    relume.save(path, before)
    with pytest.raises(ContractError, match=r"model/embed\.weight: .* or in grow="):
        relume.restore(path, after)
    new_rows = whole(after["model"].embed.weight)[5:]
    relume.restore(path, after, grow=[grow])
    assert_grown(embedding_state(before), embedding_state(after), new_rows)
    assert after["model"].head.weight is after["model"].embed.weight
    step(after)


def test_a_file_of_torchs_own_grows_with_its_optimizer(tmp_path):
    before, after = training(5, steps=2), training(8)
    del after["gradients"]
    torch.save({name: before[name].state_dict() for name in after}, tmp_path / "own.pt")
    with pytest.warns(relume.InexactWarning, match="by position"):
        relume.restore(tmp_path / "own.pt", after, grow=["model/embed"])
    old, new = (state["optimizer"].state_dict()["state"][0] for state in (before, after))
    assert_grown(old, new, None)


def test_a_meta_model_grows_once_that_array_has_values(path):
    before = training(5, steps=1)
    relume.save(path, before)
    with torch.device("meta"):
        model = Language(8)
    with pytest.raises(ContractError, match="give this array its first values"):
        relume.restore(path, {"model": model}, grow=["model/embed"])
    model.head.weight = model.embed.weight = nn.Parameter(torch.ones(8, 4))
    relume.restore(path, {"model": model}, grow=["model/embed"])
    assert bits(model.embed.weight) == bits(
        torch.cat([before["model"].embed.weight, torch.ones(3, 4)])
    )
    assert bits(model.mix) == bits(before["model"].mix)


TURNED = {"model/mix.weight": Source("model/mix.weight").T}


def test_moments_and_gradients_follow_a_source(path):
    before, after = training(8, steps=2), training(5)
    relume.save(path, before)
    first_rows = Source("model/embed.weight")[:5]
    sources = TURNED | {"model/embed.weight": first_rows, "model/head.weight": first_rows}
    relume.restore(path, after, sources=sources)
    rows = {name: old[:5] if old.ndim else old for name, old in embedding_state(before).items()}
    assert bits(embedding_state(after)) == bits(rows)
    old, new = before["model"].mix.weight, after["model"].mix.weight
    assert bits([new, new.grad]) == bits([old.T, old.grad.T])
    moments = after["optimizer"].state[new]["exp_avg"], before["optimizer"].state[old]["exp_avg"].T
    assert torch.equal(*moments)
    step(after)


def test_factored_moments_cannot_follow_a_source(path):
    relume.save(path, training(5, torch.optim.Adafactor, 1))
    after = training(5, torch.optim.Adafactor)
    with pytest.raises(ContractError, match=r"goes with model/mix\.weight"):
        relume.restore(path, after, sources=TURNED)
    relume.restore(path, after, sources=TURNED, keep=["optimizer"])


def test_a_source_is_frozen_as_it_was_saved(path):
    relume.save(path, {"model": nn.Linear(2, 3).requires_grad_(False)})
    with torch.device("meta"):
        model = nn.Linear(3, 2, bias=False)
    options = {"sources": {"model/weight": Source("model/weight").T}, "unexpected": "ignore"}
    assert "pass check_trainable='saved'" in str(relume.check(path, {"model": model}, **options))
    relume.restore(path, {"model": model}, check_trainable="saved", **options)
    assert not model.weight.requires_grad and not model.weight.is_meta


def test_a_tensor_that_is_filled_in_chunks_grows(path):
    """A conjugate view passes through host memory as a tensor on a device does."""
    saved = torch.arange(2200 * 2000.0).reshape(2200, 2000) * 1j
    relume.save(path, {"w": saved})
    target = torch.ones(2100, 2200, dtype=saved.dtype).conj()
    relume.restore(path, {"w": target}, sources={"w": Source("w").T}, grow=["w"])
    assert torch.equal(target[:2000], saved.T) and (target[2000:] == 1).all()


def grow_sharded(path):
    from torch.distributed.fsdp import fully_shard

    state = training(8, prepare=fully_shard)
    new_rows = whole(state["model"].embed.weight)[5:]
    with warnings.catch_warnings(action="error", category=relume.InexactWarning):
        relume.restore(path, state, grow=["model/embed.weight"], sources=TURNED)
    found = embedding_state(state) | {"mix": whole(state["model"].mix.weight).T}
    step(state)
    return {name: values.tolist() for name, values in found.items()}, new_rows.tolist()


def test_a_sharded_model_grows(path):
    before = training(5, steps=2)
    relume.save(path, before)
    expected = embedding_state(before) | {"mix": whole(before["model"].mix.weight)}
    for found, new_rows in launch(3, grow_sharded, path):
        found = {name: torch.tensor(values) for name, values in found.items()}
        assert_grown(expected, found, torch.tensor(new_rows))


def grow_flattened(path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.manual_seed(8)
    model = FullyShardedDataParallel(Language(8), device_id=torch.device("cpu"))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    relume.restore(path, state, grow=["model/embed.weight"], sources=TURNED)
    relume.save(path, state, overwrite=True)


def test_a_model_that_fsdp1_has_flattened_grows(path):
    before, after = training(5, steps=2), training(8)
    relume.save(path, before)
    expected = training(8)
    relume.restore(path, expected, grow=["model/embed.weight"], sources=TURNED)
    launch(2, grow_flattened, path)
    del after["gradients"], expected["gradients"]
    assert bits(relume.restore(path, after)) == bits(expected)
