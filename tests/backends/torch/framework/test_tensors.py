import numpy as np
import pytest
import torch
from torch import nn

import relume
from torch_support import bits, launch

DTYPES = sorted(
    {d for d in vars(torch).values() if type(d) is torch.dtype and ".q" not in str(d)}, key=str
)


def noise(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (3, 4 * dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.view(dtype)


def test_every_dtype_keeps_its_bits_in_place_and_in_a_new_tensor(path):
    state = {str(dtype): noise(dtype, 0) for dtype in DTYPES}
    relume.save(path, state)
    in_place = {str(dtype): noise(dtype, 1) for dtype in DTYPES}
    for target in (in_place, dict.fromkeys(state)):
        for name, tensor in relume.restore(path, dict(target)).items():
            assert target[name] is None or tensor is target[name]
            assert tensor.dtype == state[name].dtype
            assert torch.equal(tensor.view(torch.uint8), state[name].view(torch.uint8))
    assert relume.load(path)["torch.bfloat16"].dtype.name == "bfloat16"


def test_raw_bits_are_not_taken_for_another_dtype(path):
    name = "float4_e2m1fn_x2" if torch.__version__ >= "2.8" else "uint4"
    relume.save(path, {"x": noise(getattr(torch, name), 0)})
    with pytest.raises(relume.ContractError, match=name):
        relume.restore(path, {"x": noise(torch.uint8, 0)}, cast=True)


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


VIEWS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, ::2],
    "scalar": lambda x: x[1, 2],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: x.conj(),
    "negative": lambda x: x.conj().imag,
    "expanded": lambda x: x[0].expand(5, 4),
    "unfolded": lambda x: x[0].unfold(0, 2, 1),
    "inference": inference_tensor,
    "inference-conjugate": lambda x: inference_tensor(x).conj(),
    "coo": lambda x: x.real.relu().to_sparse(),
    "csr": lambda x: x.real.relu().to_sparse_csr(),
    "csc": lambda x: x.real.relu().to_sparse_csc(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_saved_by_value_and_restored_as_the_same_object(path, view):
    torch.manual_seed(0)
    saved, target = (VIEWS[view](torch.randn(3, 4, dtype=torch.complex64)) for _ in range(2))
    relume.save(path, {"x": saved})
    assert relume.restore(path, {"x": target})["x"] is target
    assert bits(target) == bits(saved)


def test_an_expanded_target_takes_arbitrary_values(path):
    relume.save(path, {"x": (saved := torch.randn(3, 4))})
    assert bits(relume.restore(path, {"x": torch.zeros(4).expand(3, 4)})["x"]) == bits(saved)


def test_a_tensor_and_its_conjugate_are_not_tied(path):
    x = torch.randn(3, dtype=torch.complex64)
    relume.save(path, {"x": x, "y": x.conj()})
    assert np.array_equal(relume.load(path)["y"], x.numpy().conj())


def test_a_staged_tensor_moves_in_bounded_chunks(path, monkeypatch):
    from relume_torch._framework.arrays import StagedArray

    sizes, stage = [], StagedArray._stage
    monkeypatch.setattr(
        StagedArray, "_stage", lambda a, box: sizes.append(box.size) or stage(a, box)
    )
    saved = torch.arange(5 << 20).to(torch.complex64).conj()
    relume.save(path, {"x": saved})
    assert torch.equal(relume.restore(path, {"x": torch.empty_like(saved).conj()})["x"], saved)
    assert max(sizes) < saved.numel()


def test_saving_and_restoring_leave_a_tensor_resizable(path):
    relume.save(path, state := {"x": torch.ones(3)})
    relume.restore(path, state)
    assert state["x"].resize_(1000).shape == (1000,)


def test_autograd_notices_a_restore(path):
    weight = nn.Parameter(torch.ones(3))
    relume.save(path, {"w": weight})
    loss = (weight * weight).sum()
    relume.restore(path, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sizes_dtypes_devices_and_generators(path):
    generator = torch.Generator().manual_seed(3)
    state = {"size": torch.Size([2, 3]), "dtypes": [torch.bfloat16, torch.int8], "g": generator}
    state["device"] = torch.device("cuda:1")
    relume.save(path, state)
    target = {"size": torch.Size([]), "dtypes": [torch.float32] * 2, "g": torch.Generator()}
    restored = relume.restore(path, target | {"device": torch.device("cpu")})
    assert bits(torch.rand(3, generator=restored.pop("g"))) == bits(
        torch.rand(3, generator=generator)
    )
    del state["g"]
    assert restored == state
    assert type(restored["size"]) is torch.Size


def test_the_global_generator_comes_back_and_no_device_starts(path):
    relume.save(path, {"rng": relume.RNG()})
    expected = torch.rand(3)
    relume.restore(path, {"rng": relume.RNG()})
    assert torch.equal(torch.rand(3), expected)
    assert torch.cuda.is_available() or not torch.cuda.is_initialized()


class Labelled(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def freed_view():
    view = torch.ones(4)[1:]
    view.untyped_storage().resize_(0)
    return view


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def test_a_subclass_with_ordinary_storage_is_filled(path):
    relume.save(path, {"x": torch.ones(3).as_subclass(Labelled)})
    restored = relume.restore(path, {"x": torch.zeros(3).as_subclass(Labelled)})["x"]
    assert (type(restored), restored.tolist()) == (Labelled, [1, 1, 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.Tensor._make_wrapper_subclass(Opaque, (3,)), "Opaque"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "quantised"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(3, device="meta"), "no values"),
        (lambda: nn.LazyLinear(3), "no values"),
        (lambda: torch.utils.data.DataLoader(range(3)), "StatefulDataLoader"),
        (freed, "freed"),
        (freed_view, "freed"),
    ],
)
def test_what_cannot_be_captured_is_refused_by_path(path, make, words):
    with pytest.raises(relume.UnsupportedError, match=f"odd.*{words}"):
        relume.save(path, {"odd": make()})
    assert not path.exists()


@pytest.mark.parametrize("present", [None, [torch.zeros(1)]])
def test_a_new_tensor_has_the_saved_memory_order(path, present):
    class Holder:
        def __init__(self, held):
            self.held = held

        def state_dict(self):
            return {"held": self.held}

        def load_state_dict(self, state):
            self.held = state["held"]

    saved = [torch.rand(3, 4).T, torch.rand(2, 3, 4).permute(1, 2, 0), torch.rand(2, 2)]
    relume.save(path, {"x": Holder(saved)})
    restored = relume.restore(path, {"x": Holder(present)})["x"].held
    assert bits(restored) == bits(saved)
    assert [tensor.stride() for tensor in restored] == [tensor.stride() for tensor in saved]


def on_a_device_with_no_addresses(path):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    a, b = (torch.full((3,), value).to("lazy") for value in (1.0, 2.0))
    relume.save(path, {"a": a, "b": b, "again": a})
    with relume.open(path) as checkpoint:
        ties = [leaf.tied_to for leaf in checkpoint.leaves.values()]
    target = {name: torch.zeros(3).to("lazy") for name in "ab"}
    relume.restore(path, target)
    return ties, [tensor.cpu().tolist() for tensor in target.values()]


def test_tensors_with_no_address_are_tied_only_to_themselves(path):
    (outcome,) = launch(1, on_a_device_with_no_addresses, path)
    assert outcome == ([None, None, "a"], [[1] * 3, [2] * 3])


def test_overlapping_targets_must_have_been_saved_alike(path):
    def views(w):
        return {"w": w, "t": w.T, "row": w[1]}

    relume.save(path, saved := views(torch.rand(3, 3)))
    assert bits(relume.restore(path, views(torch.zeros(3, 3)))) == bits(saved)
    relume.save(path, saved | {"t": torch.rand(3, 3)}, overwrite=True)
    with pytest.raises(relume.ContractError, match="shares memory"):
        relume.restore(path, views(target := torch.zeros(3, 3)))
    assert not target.any()


def test_the_generator_of_mps_is_saved_and_missed(path, monkeypatch):
    """A CPU generator stands for that of MPS."""
    generator = torch.Generator()
    with monkeypatch.context() as on_a_mac:
        on_a_mac.setattr(torch.backends.mps, "is_available", lambda: True)
        on_a_mac.setattr(torch.mps, "get_rng_state", generator.get_state)
        on_a_mac.setattr(torch.mps, "set_rng_state", generator.set_state)
        relume.save(path, {"rng": relume.RNG()})
        expected = torch.rand(2, generator=generator)
        relume.restore(path, {"rng": relume.RNG()})
    assert torch.equal(torch.rand(2, generator=generator), expected)
    with pytest.warns(relume.InexactWarning, match="no mps device"):
        relume.restore(path, {"rng": relume.RNG()})
