import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import relume
from torch_support import bits


class Net(nn.Module):
    def __init__(self, seed, *, tied=True, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(width, width)
        self.module = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, width)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.module(self.embed(x)))


def used(model):
    model(torch.randn(3, 4)).square().sum().backward()
    return model


def wrapped(model):
    model.module = checkpoint_wrapper(torch.compile(model.module, backend="eager"))
    return torch.compile(nn.DataParallel(model), backend="eager")


def hooked(model):
    model.register_load_state_dict_post_hook(lambda module, keys: None)
    return wrapped(model)


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("torch 2.16 has no torch.jit.script")
    return torch.jit.script(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [wrapped, hooked, scripted])
def test_wrappers_leave_no_trace_and_a_real_module_segment_stays(path, wrap):
    saved = used(Net(0))
    expected = bits(saved)
    relume.save(path, {"model": wrap(saved)})
    assert [*relume.load(path)["model"]] == [*expected]
    assert bits(relume.restore(path, {"model": Net(1)})["model"]) == expected

    inner = Net(2)
    tensors = inner.state_dict()
    target = wrap(inner)
    assert relume.restore(path, {"model": target})["model"] is target
    assert bits(tensors) == expected


def test_roles_ties_and_stale_gradients(path):
    saved = used(Net(0))
    saved.head.bias.requires_grad_(False)
    relume.save(path, {"model": saved})
    with relume.open(path) as checkpoint:
        leaves = checkpoint.leaves
    assert leaves["model/head.weight"].tied_to == "model/embed.weight"
    names = ("embed.bias", "head.bias", "module.1.running_var")
    described = [(leaves[f"model/{n}"].role, leaves[f"model/{n}"].trainable) for n in names]
    assert described == [("parameter", True), ("parameter", False), ("buffer", False)]

    target = used(Net(1))
    with pytest.raises(relume.ContractError, match=r"trainable now.*model/head.bias"):
        relume.restore(path, {"model": target})
    assert target.head.bias.grad is not None
    relume.restore(path, {"model": target}, check_trainable=False)
    assert all(parameter.grad is None for parameter in target.parameters())


def test_a_mismatch_names_both_shapes_and_changes_nothing(path):
    relume.save(path, {"model": Net(0)})
    before = bits(target := Net(1, width=8))
    with pytest.raises(relume.ContractError, match=r"embed.weight.*\(4, 4\).*\(8, 8\)"):
        relume.restore(path, {"model": target})
    assert bits(target) == before


def test_an_average_resumes_and_loads_into_the_model(path):
    ema = AveragedModel(Net(0))
    for seed in (1, 2):
        ema.update_parameters(Net(seed))
    relume.save(path, {"model": Net(3), "ema": ema})
    assert bits(relume.restore(path, {"ema": AveragedModel(Net(4))})["ema"]) == bits(ema)
    model = relume.restore(path, {"model": Net(4)}, sources={"model": "ema/module"})["model"]
    assert bits(model) == bits(ema.module)


def test_a_meta_model_keeps_its_ties_its_attributes_and_its_optimizer(path):
    def build():
        model = Net(0)
        model.register_buffer("mask", torch.ones(2), persistent=False)
        model.embed.weight.no_decay = True
        return {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}

    saved = build()
    used(saved["model"])
    saved["optimizer"].step()
    relume.save(path, saved)
    with torch.device("meta"):
        target = build()
        with pytest.warns(UserWarning, match="mask are not persistent"):
            relume.restore(path, target)
    model = target["model"]
    assert (
        model.head.weight is model.embed.weight is target["optimizer"].param_groups[0]["params"][0]
    )
    assert type(model.head.weight) is nn.Parameter and model.head.weight.no_decay
    for state in (saved, target):
        torch.manual_seed(0)
        used(state["model"].requires_grad_().train())
        state["model"].zero_grad()
        used(state["model"])
        state["optimizer"].step()
    assert bits(target) == bits(saved)


def test_a_meta_parameter_keeps_its_hooks_and_its_gradient_dtype(path):
    relume.save(path, nn.Linear(2, 2))
    model, calls = nn.Linear(2, 2, device="meta"), []
    model.weight.register_hook(lambda gradient: calls.append("before"))
    model.weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("after"))
    dtype = torch.float32
    if hasattr(model.bias, "grad_dtype"):  # from torch 2.10 on
        dtype = model.bias.grad_dtype = torch.float64
    relume.restore(path, model)(torch.ones(2)).sum().backward()
    assert (calls, model.bias.grad.dtype) == (["before", "after"], dtype)


def test_a_meta_rnn_works_despite_its_weak_references(path):
    relume.save(path, saved := nn.LSTM(2, 2))
    model, x = relume.restore(path, nn.LSTM(2, 2, device="meta")), torch.ones(3, 2)
    assert bits(model(x)) == bits(saved(x))


def test_a_meta_tensor_that_a_view_holds_is_refused_before_any_change(path):
    relume.save(path, {"x": torch.ones(3)})
    view = (target := torch.empty(3, device="meta"))[1:]
    with pytest.raises(relume.ContractError, match="a view or a graph"):
        relume.restore(path, {"x": target})
    assert view.is_meta


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
def test_the_observers_of_quantisation_aware_training_take_the_saved_shapes(path):
    def build():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
        return torch.ao.quantization.prepare_qat(model)

    (saved := build())(torch.randn(2, 4))
    relume.save(path, saved)
    model, x = relume.restore(path, build()), torch.randn(2, 4)
    assert bits([model(x), model]) == bits([saved(x), saved])


def test_lazy_modules_take_the_saved_shapes(path):
    saved = used(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.Adam(saved.parameters())
    optimizer.step()
    relume.save(path, {"model": saved, "optimizer": optimizer})
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    state = relume.restore(path, {"model": lazy, "optimizer": torch.optim.Adam(lazy.parameters())})
    assert bits(state["optimizer"]) == bits(optimizer)
    x = torch.randn(3, 4)
    assert bits([lazy(x), lazy]) == bits([saved(x), saved])


class Remembering(nn.Linear):
    def __init__(self, memory=None):
        super().__init__(2, 2)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


@pytest.mark.parametrize("with_hook", [False, True])
def test_extra_state_takes_the_saved_structure(path, with_hook):
    memory = {"seen": torch.arange(5), "names": ("a", 1)}
    relume.save(path, {"model": nn.Sequential(Remembering(memory))})
    target = nn.Sequential(Remembering({"seen": torch.zeros(1), "old": 0}))
    if with_hook:
        target.register_load_state_dict_pre_hook(lambda *arguments: None)
    assert bits(relume.restore(path, {"model": target})["model"][0].memory) == bits(memory)


def transposing(seed):
    def on_save(module, state, prefix, metadata):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        state[f"{prefix}offset"] = state.pop(f"{prefix}bias")
        state[f"{prefix}seed"] = module.seed

    def on_load(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        state[f"{prefix}bias"] = state.pop(f"{prefix}offset")
        module.seed = state.pop(f"{prefix}seed")

    torch.manual_seed(seed)
    layer = nn.Linear(4, 2)
    layer.seed, layer.loaded = seed, []
    layer.register_state_dict_post_hook(on_save)
    layer.register_load_state_dict_pre_hook(on_load)
    layer.register_load_state_dict_post_hook(lambda m, _: m.loaded.append(bits(m.weight)))
    model = nn.Sequential(layer)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_hooks_that_rename_transform_and_add_are_honoured(path):
    saved = transposing(0)
    used(saved["model"])
    saved["optimizer"].step()
    relume.save(path, saved)
    assert relume.load(path)["model"]["0.weight"].shape == (4, 2)
    target = relume.restore(path, transposing(1))
    assert bits(target) == bits(saved)
    assert target["model"][0].loaded == [bits(saved["model"][0].weight)]

    layer = (target := transposing(1))["model"][0]
    before = bits(layer.weight)
    relume.restore(path, {"model": target["model"]}, keep=["**/weight", "**/seed"])
    assert (bits(layer.weight), layer.seed) == (before, 1)
    assert bits(layer.bias) == bits(saved["model"][0].bias)


class AdapterOnly(Net):
    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if "bias" in key}


def test_an_overridden_state_dict_chooses_what_is_saved(path):
    saved = AdapterOnly(0)
    relume.save(path, {"model": saved, "optimizer": torch.optim.SGD([saved.head.bias])})
    weight = bits((target := AdapterOnly(1)).head.weight)
    relume.restore(path, {"model": target})
    assert (bits(target), bits(target.head.weight)) == (bits(saved), weight)


@pytest.mark.parametrize(
    "normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_reparametrised_layers(path, normalise):
    saved = used(normalise(nn.Linear(4, 4)))
    relume.save(path, {"model": saved})
    target = relume.restore(path, {"model": normalise(nn.Linear(4, 4))})["model"]
    x = torch.randn(3, 4)
    assert bits(target(x)) == bits(saved(x))


@pytest.mark.parametrize("wrap", [lambda model: model, hooked])
def test_the_target_is_frozen_and_unfrozen_as_it_was_saved(path, wrap):
    (saved := Net(0)).head.bias.requires_grad_(False)
    relume.save(path, {"model": saved})
    (target := Net(1)).embed.requires_grad_(False)
    relume.restore(path, {"model": wrap(target)}, check_trainable="saved")
    frozen = [name for name, own in target.named_parameters() if not own.requires_grad]
    assert frozen == ["head.bias"]


@pytest.mark.parametrize("held", [torch.ones(4), torch.Size([2, 2])])
def test_an_empty_parameter_that_stands_for_values_elsewhere_is_refused(path, held):
    model = nn.Linear(2, 2)
    model.weight.data = torch.empty(0)
    relume.save(path, {"model": model})
    model.weight.partition = held
    with pytest.raises(relume.UnsupportedError, match=r"model/weight.*held elsewhere"):
        relume.save(path, {"model": model}, overwrite=True)
    with pytest.raises(relume.UnsupportedError, match="held elsewhere"):
        relume.restore(path, {"model": model})


def test_a_module_that_may_be_offloaded_is_named(path):
    relume.save(path, nn.Linear(2, 2, bias=False))
    model = nn.Linear(2, 2, bias=False, device="meta")
    model.forward = lambda x: x
    with pytest.warns(relume.InexactWarning, match="weight is on the meta.*offload"):
        relume.restore(path, model)


@pytest.mark.filterwarnings("error")
def test_an_empty_run_says_nothing_of_a_model_on_the_meta_device(path):
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    assert relume.Run(path).resume({"model": model}) == (0, {"model": model})
