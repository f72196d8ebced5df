import numpy as np
import pytest
import torch
from torch import nn, optim

import relume
from torch_support import bits

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and kind is not optim.Optimizer
} | {
    "SGD": lambda parameters: optim.SGD(parameters, momentum=0.9),
    "fused": lambda parameters: optim.AdamW(parameters, fused=True, amsgrad=True),
    "tensor-lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.1)),
    "LBFGS": lambda parameters: optim.LBFGS(parameters, lr=0.1, max_iter=2),
    "sparse-SGD": lambda parameters: optim.SGD(parameters, momentum=0.9),
}


def build(seed, make=optim.AdamW, *, sparse=False):
    torch.manual_seed(seed)
    layers = [nn.Embedding(6, 3, sparse=sparse)]
    layers += [] if sparse else [nn.Linear(3, 3, bias=False) for _ in range(2)]
    model = nn.Sequential(*layers)
    return {"model": model, "optimizer": make(list(model.parameters()))}


def train(state, steps=2):
    def closure():
        state["optimizer"].zero_grad()
        loss = state["model"](torch.tensor([1, 2, 2])).float().sin().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        state["optimizer"].step(closure)
    return state


def by_name(state):
    slots = state["optimizer"].state
    return bits({name: slots.get(p) for name, p in state["model"].named_parameters()})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_and_rolls_back_bit_for_bit(path, name):
    def fresh(seed):
        return build(seed, OPTIMIZERS[name], sparse="sparse" in name.lower())

    saved = train(fresh(0))
    relume.save(path, saved)
    at_save, later = bits(saved), bits(train(saved))
    assert later == bits(train(fresh(0), 4))
    for target in (fresh(1), saved):
        relume.restore(path, target)
        assert bits(target) == at_save
        assert bits(train(target)) == later


def test_a_rollback_reuses_the_slots_memory(path):
    relume.save(path, state := train(build(0)))
    slots = state["optimizer"].state[state["model"][0].weight]
    relume.restore(path, train(state))
    assert state["optimizer"].state[state["model"][0].weight]["exp_avg"] is slots["exp_avg"]


def test_a_fresh_optimizer_is_saved_without_a_step_and_empties_a_used_one(path):
    relume.save(path, state := build(0))
    assert not state["optimizer"].state
    assert not relume.restore(path, train(state))["optimizer"].state


def test_state_follows_the_parameter_and_not_its_position(path):
    relume.save(path, saved := train(build(0)))
    target = build(1, lambda parameters: optim.AdamW(parameters[::-1]))
    target["model"](torch.tensor([0])).sum().backward()
    assert by_name(relume.restore(path, target)) == by_name(saved)


def test_slots_keep_their_dtype_their_strides_and_their_odd_values(path):
    def build_conv():
        model = nn.Conv2d(2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    saved = build_conv()
    odd = {
        "master": torch.rand_like(saved["model"].weight, dtype=torch.float32),
        "mode": "fast",
        "history": [torch.ones(1), None, 2],
    }
    saved["optimizer"].state[saved["model"].weight] = odd
    saved["optimizer"].state["shared"] = {"count": torch.tensor(3)}
    relume.save(path, saved)
    with torch.inference_mode(False):
        target = build_conv()
    with torch.inference_mode():
        relume.restore(path, target)
    assert bits(target) == bits(saved)
    master = target["optimizer"].state[target["model"].weight]["master"]
    assert master.stride() == target["model"].weight.stride() and not master.is_inference()


def grouped(*division, **options):
    def make(parameters):
        groups = [{"params": [parameters[n] for n in group]} for group in division]
        return optim.AdamW([g | {"lr": 0.1 * len(g["params"])} for g in groups], **options)

    return make


def test_options_come_back_and_one_that_was_not_saved_keeps_its_default(path):
    saved = train(build(0, grouped([0], [1, 2], betas=(0.5, 0.6))))
    saved["optimizer"].param_groups[0].update(lr=0.7, name="embedding")
    expected = bits(saved)
    del saved["optimizer"].param_groups[0]["maximize"]
    relume.save(path, saved)
    assert bits(relume.restore(path, build(1, grouped([0], [1, 2])))) == expected
    target = relume.restore(path, build(1, grouped([0], [1, 2])), keep=["**/lr"])
    assert [target["optimizer"].param_groups[0][key] for key in ("lr", "betas")] == [
        0.1,
        (0.5, 0.6),
    ]


def test_groups_in_another_order_get_their_own_options_unless_a_scheduler_counts_them(path):
    saved = train(build(0, grouped([0], [1, 2])))
    saved["optimizer"].param_groups[0]["lr"] = 0.7
    relume.save(path, saved)
    with pytest.warns(UserWarning, match="another order"):
        target = relume.restore(path, build(1, grouped([1, 2], [0])))
    assert [group["lr"] for group in target["optimizer"].param_groups] == [0.2, 0.7]
    optim.lr_scheduler.StepLR(saved["optimizer"], 1)
    relume.save(path, saved, overwrite=True)
    with pytest.raises(relume.ContractError, match="scheduler knows them by position"):
        relume.restore(path, target)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (optim.Adam, r"torch.optim.AdamW.*torch.optim.Adam'"),
        (grouped([0, 1, 2]), "2 parameter groups, and has 1"),
        (grouped([0, 1], [2]), r"changed group: model/1.weight"),
        (grouped([0], [1]), r"unexpected.*model/2.weight"),
        (lambda p: grouped([0], [1, 2])([*p[:2], nn.Parameter(torch.ones(7))]), "in no model"),
    ],
)
def test_another_optimizer_is_refused_before_any_change(path, make, words):
    relume.save(path, train(build(0, grouped([0], [1, 2]))))
    before = bits(target := build(1, make))
    with pytest.raises(relume.ContractError, match=words) as caught:
        relume.restore(path, target)
    assert not caught.value.modified and bits(target) == before


def test_a_new_parameter_is_refused_unless_it_is_kept(path):
    relume.save(path, saved := train(build(0)))
    model = build(1)["model"].append(nn.Linear(3, 3))
    target = train({"model": model, "optimizer": optim.AdamW(model.parameters())}, 1)
    own = by_name(target)
    with pytest.raises(relume.ContractError, match=r"optimizer/group_of/model/3.weight: missing"):
        relume.restore(path, target, keep=["model/3"])
    assert by_name(relume.restore(path, target, keep=["**/3"])) == own | by_name(saved)


def test_a_kept_layer_of_another_shape_does_not_get_the_old_slots(path):
    relume.save(path, train(build(0)))
    model = build(1)["model"]
    model[2] = nn.Linear(3, 7, bias=False)
    target = {"model": model, "optimizer": optim.AdamW(model.parameters())}
    with pytest.raises(relume.ContractError, match=r"state/model/2.weight.*\(3, 3\).*\(7, 3\)"):
        relume.restore(path, target, keep=["model/2"])
    relume.restore(path, target, keep=["**/model/2"])
    assert len(target["optimizer"].state) == 2


def test_state_follows_a_renamed_parameter_but_not_a_copied_one(path):
    relume.save(path, saved := train(build(0)))
    swap = {"model/1": "model/2", "model/2": "model/1"}
    assert (
        by_name(relume.restore(path, build(1), sources=swap))["1.weight"]
        == by_name(saved)["2.weight"]
    )
    with pytest.raises(relume.ContractError, match="two of its parameters"):
        relume.restore(path, build(1), sources={"model/1": "model/2"}, unexpected="ignore")


def test_an_optimizer_needs_its_model_in_the_state(path):
    with pytest.raises(relume.ContractError, match="put the model"):
        relume.save(path, {"optimizer": build(0)["optimizer"]})


def test_lbfgs_refuses_another_order(path):
    relume.save(path, train(build(0, OPTIMIZERS["LBFGS"])))
    with pytest.raises(relume.ContractError, match="same order"):
        relume.restore(path, build(1, lambda parameters: optim.LBFGS(parameters[::-1])))


class Counting(optim.Adam):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def test_an_optimizer_with_a_state_dict_of_its_own_is_still_bound_by_id(path):
    saved = train(build(0, Counting))
    saved["optimizer"].count = 5
    saved["optimizer"].state[saved["model"][0].weight].update(mode="x", wide=torch.rand(2).double())
    relume.save(path, saved)
    target = relume.restore(path, build(1, lambda parameters: Counting(parameters[::-1])))
    assert (target["optimizer"].count, by_name(target)) == (5, by_name(saved))


def test_a_state_dict_of_another_layout_gives_what_the_attributes_lack(path):
    def with_hooks(seed, outside):
        state = build(seed)
        optimizer = state["optimizer"]
        optimizer.register_state_dict_post_hook(lambda _, packed: {"inner": packed, **outside})

        def unpack(_, packed):
            outside["count"] = packed["count"]
            return packed["inner"]

        optimizer.register_load_state_dict_pre_hook(unpack)
        return state

    relume.save(path, saved := train(with_hooks(0, {"count": 5})))
    target = relume.restore(path, with_hooks(1, outside := {"count": 0}))
    assert outside == {"count": 5} and bits(train(target)) == bits(train(saved))


def save_with_torch(path, state, change=lambda packed: None):
    packed = state["optimizer"].state_dict()
    change(packed)
    torch.save({"model": state["model"].state_dict(), "optimizer": packed}, path)


def test_an_old_torch_file_is_bound_by_position_with_a_warning(path):
    def age(packed):
        del packed["param_groups"][0]["decoupled_weight_decay"], packed["param_groups"][0]["fused"]
        packed["state"] = {n: s | {"step": int(s["step"])} for n, s in packed["state"].items()}

    save_with_torch(path, saved := train(build(0)), age)
    with pytest.warns(UserWarning, match="by position"):
        target = relume.restore(path, build(1))
    assert bits(train(target)) == bits(train(saved))


@pytest.mark.parametrize("layout", ["param_names", "fqn"])
def test_a_torch_file_with_names_is_bound_by_name(path, layout):
    def name(packed):
        names = [f"module.{n}.weight" for n in range(3)]
        if layout == "fqn":
            packed["state"] = dict(zip(names, packed["state"].values(), strict=True))
        packed["param_groups"][0]["params" if layout == "fqn" else layout] = names

    save_with_torch(path, saved := train(build(0)), name)
    target = relume.restore(path, build(1, lambda parameters: optim.AdamW(parameters[::-1])))
    assert by_name(target) == by_name(saved)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda parameters: optim.AdamW(parameters[::-1]), r"shape \(6, 3\).*\(3, 3\)"),
        (lambda parameters: optim.AdamW(parameters[:2]), "3 parameters, and has 2"),
        (optim.SGD, "another class"),
        (optim.Adam, "another class"),
    ],
)
def test_a_torch_file_that_does_not_fit_is_refused(path, make, words):
    save_with_torch(path, train(build(0)))
    with pytest.raises(relume.ContractError, match=words):
        relume.restore(path, build(1, make))


def test_a_rollback_drops_shared_entries_and_names_the_options_that_it_cannot(path):
    relume.save(path, state := build(0))
    train(state)["optimizer"].state["count"] = 2
    state["optimizer"].param_groups[0]["step"] = 2
    with pytest.warns(relume.InexactWarning, match=r"keeps \['step'\]"):
        assert not relume.restore(path, state)["optimizer"].state


def test_slots_of_a_tensor_that_left_the_groups_are_named(path):
    state = train(build(0))
    state["optimizer"].param_groups[0]["params"].pop()
    with pytest.warns(relume.InexactWarning, match="none of its groups"):
        relume.save(path, state)


def test_odd_slots_and_options_come_back_as_what_they_were(path):
    def odd(seed):
        state = build(seed)
        state["optimizer"].param_groups[0].update(dtype=torch.float64, clip=abs)
        return state

    saved = odd(0)
    first, second, _ = saved["model"].parameters()
    generator = torch.Generator().manual_seed(3)
    slots = {"history": np.arange(3.0), "noise": generator, "partner": second}
    saved["optimizer"].state.update({first: slots, second: torch.ones(2)})
    relume.save(path, saved)
    target = relume.restore(path, odd(1))
    first, second, _ = target["model"].parameters()
    got = target["optimizer"].state[first]
    assert type(got["history"]) is np.ndarray and got["partner"] is second
    assert torch.equal(got["noise"].get_state(), generator.get_state())
    assert torch.equal(target["optimizer"].state[second], torch.ones(2))
    assert target["optimizer"].param_groups[0]["clip"] is abs


def test_a_torch_file_leaves_functions_and_dtypes_usable_and_has_shared_entries(path):
    def odd(seed, dtype):
        state = build(seed, lambda _: None)
        state["optimizer"] = optim.AdamW(state["model"].named_parameters())
        state["optimizer"].param_groups[0].update(dtype=dtype, clip=abs)
        return state

    saved = train(odd(0, torch.float64))
    saved["optimizer"].state["count"] = torch.tensor(3)
    save_with_torch(path, saved)
    optimizer = relume.restore(path, odd(1, torch.float16))["optimizer"]
    assert [optimizer.param_groups[0][key] for key in ("dtype", "clip")] == [torch.float64, abs]
    assert optimizer.state["count"] == 3


@pytest.mark.parametrize("by_torch", [False, True])
def test_slots_get_their_memory_order_back(path, by_torch):
    def named(seed):
        state = build(seed)
        return state | {"optimizer": optim.AdamW(state["model"].named_parameters())}

    saved = train(named(0))
    slots = saved["optimizer"].state[saved["model"][1].weight]
    slots.update(exp_avg=torch.rand(3, 3).T, bases=[torch.rand(2, 4).T])
    (save_with_torch if by_torch else relume.save)(path, saved)
    for target in (named(1), train(named(1))):
        got = relume.restore(path, target)["optimizer"].state[target["model"][1].weight]
        assert (got["exp_avg"].stride(), got["bases"][0].stride()) == ((1, 3), (1, 4))
        assert bits(got) == bits(slots)
