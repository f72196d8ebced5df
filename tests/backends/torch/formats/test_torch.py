import argparse
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import Trap, assert_exact_or_refused, awkward_state, each_flip, run_without
from relume.plugin import Box

torch = pytest.importorskip("torch")


@pytest.fixture(params=["zip", "legacy"])
def save(request, path):
    def save(value):
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "zip")
        return path

    return save


def make_model():
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_views_of_one_storage(save):
    base, waves = torch.arange(24.0).reshape(4, 6), torch.tensor([1 + 2j])
    views = [
        base,
        base.T,
        base[1:, ::2],
        base[2, 3],
        base[0].expand(2, 6),
        base[:0],
        base.view(4, 6),
    ]
    views += [waves.conj(), (2 * waves).conj().imag, torch.nn.Parameter(base + 1)]
    found = relume.load(save(views))
    assert_exact(found, [view.detach().resolve_conj().resolve_neg().numpy() for view in views])
    assert found[6] is found[0]


def test_any_box_of_a_large_transposed_tensor(path):
    torch.save(values := torch.arange(2200 * 2200, dtype=torch.int32).reshape(2200, -1).T, path)
    array = relume.open(path).leaves[""].array
    for box in (Box.whole(array.shape), Box((5, 7), (2000, 3)), Box((9, 1), (1, 2199))):
        assert_exact(array.get(box), values.numpy()[box.slices()])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "uint16", "bool", "complex128"])
def test_dtypes(path, name):
    torch.save(torch.tensor([0, 1]).to(getattr(torch, name)), path)
    assert_exact(relume.load(path), np.array([0, 1]).astype(getattr(ml_dtypes, name, name)))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_fits_a_live_one(save, layout):
    path = save({"w": torch.eye(3).to_sparse(layout=layout)})
    target = relume.restore(path, {"w": torch.zeros(3, 3).to_sparse(layout=layout)})
    assert_same(target["w"].to_dense(), torch.eye(3))


def test_what_the_default_torch_load_refuses(save):
    state = np.random.RandomState(1).get_state()
    extras = {"rng": state, "best": np.float64(0.5), "size": torch.Size([2])}
    path = save(extras | {"args": argparse.Namespace(on=torch.device("cuda:1"), as_=torch.half)})
    expected = extras | {"size": (2,), "args": {"on": "cuda:1", "as_": "torch.float16"}}
    assert_exact(relume.load(path), expected)


def test_tensors_from_a_gpu_are_read_on_the_host(save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save({"w": torch.ones(2)})
    assert b"cuda:3" in path.read_bytes()
    assert_same(relume.restore(path, {"w": torch.zeros(2)}), {"w": torch.ones(2)})


@pytest.mark.parametrize("trust", [False, True])
def test_a_whole_pickled_module_fits_a_live_one(save, trust):
    path = save({"model": (model := make_model())})
    target = relume.restore(path, {"model": make_model()}, trust=trust)
    assert_same(target["model"].state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:.*bound by position")
def test_an_ordinary_training_checkpoint_resumes(save):
    def make():
        return {"model": (model := make_model()), "opt": torch.optim.Adam(model.parameters())}

    state = make()
    state["model"](torch.randn(4, 3)).square().sum().backward()
    state["opt"].step()
    target = relume.restore(save({name: item.state_dict() for name, item in state.items()}), make())
    assert_same(target["model"].state_dict(), state["model"].state_dict())
    assert_same(target["opt"].state_dict()["state"], state["opt"].state_dict()["state"])


def test_nothing_runs_without_trust(save, tmp_path):
    path = save({"w": torch.ones(1), "trap": Trap(tmp_path / "sprung")})
    assert relume.load(path)["w"] == 1
    assert not (tmp_path / "sprung").exists()
    assert relume.load(path, trust=True)["w"] == 1
    assert (tmp_path / "sprung").exists()


def test_a_cut_file_is_refused_when_it_is_opened(save):
    path = save({"w": torch.ones(100)})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(relume.CorruptError):
        relume.open(path)


def test_a_flipped_bit_in_a_storage_names_its_leaf_even_in_a_view(path):
    torch.save({"view": torch.full((100,), 7, dtype=torch.uint8)[:3]}, path)
    path.write_bytes(path.read_bytes().replace(b"\7" * 100, b"\7" * 99 + b"\6"))
    with pytest.raises(relume.CorruptError, match=r"view: .*CRC"):
        relume.load(path)


def test_an_archive_that_was_zipped_again(path, tmp_path):
    torch.save({"w": torch.ones(100)}, tmp_path / "first.pt")
    source = zipfile.ZipFile(tmp_path / "first.pt")
    with source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    assert_exact(relume.load(path), {"w": np.ones(100, np.float32)})


def test_a_hugging_face_folder_of_bin_shards(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "1.bin")
    torch.save({"b": torch.zeros(1)}, tmp_path / "2.bin")
    index = {"weight_map": {"a": "1.bin", "b": "2.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert relume.load(tmp_path) == {"a": 1, "b": 0}


def test_reading_needs_no_torch_and_writing_names_the_extra(tmp_path):
    torch.save({"w": torch.arange(2)}, tmp_path / "old.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / "__0_0.distcp").touch()
    code = """
import os, relume
os.chdir(sys.argv[1])
print(relume.load("old.pt")["w"])
for attempt in (lambda: relume.save("new.pt", {}), lambda: relume.open("dcp")):
    try:
        attempt()
    except relume.UnsupportedError as error:
        print(str(error).split()[-1])
"""
    assert run_without(["torch"], code, tmp_path) == "[0 1]\nrelume[torch]\nrelume[torch]"


@pytest.mark.parametrize("mmap", [False, True])
def test_the_default_torch_load_opens_what_we_write(tmp_path, mmap):
    relume.save(tmp_path / "a.pt", awkward_state() | {"model": (model := make_model())})
    found = torch.load(tmp_path / "a.pt", mmap=mmap)
    assert list(found) == [*awkward_state(), "model"]
    assert found["embed"] is found["head"]
    assert found["half"].dtype == torch.bfloat16
    (other := make_model()).load_state_dict(found["model"])
    assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 2, 1), (0, 3, 1, 2)])
def test_an_optimizer_that_we_write_loads_by_position_in_torch_and_by_id_here(
    tmp_path, order, converted
):
    def make(order):
        a, b = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        found = [[*a.parameters(), *b.parameters()][index] for index in order]
        groups = [{"params": found[:1], "lr": 0.5}, {"params": found[1:]}]
        return {"a": a, "b": b, "opt": torch.optim.AdamW(groups)}

    state, file = make(order), tmp_path / "a.pt"
    state["b"](state["a"](torch.full((1,), 3.0))).square().backward()
    state["a"].bias.grad = None
    state["opt"].step()
    if converted:
        relume.save(tmp_path / "first", state)
    relume.save(file, relume.open(tmp_path / "first").record.tree if converted else state)
    expected = state["opt"].state_dict()
    (optimizer := make(order)["opt"]).load_state_dict(torch.load(file)["opt"])
    assert_same(optimizer.state_dict(), expected)

    target = relume.restore(file, make((order[0], *order[:0:-1])), keep=["**/bias"])
    for name in "ab":
        assert_same(
            target["opt"].state[target[name].weight], state["opt"].state[state[name].weight]
        )


def test_a_dict_that_only_has_an_optimizers_keys_is_written_as_it_is(tmp_path):
    state = {"class": "a", "param_groups": [{}], "group_of": {"x": "y"}, "state": torch.ones(1)}
    relume.save(tmp_path / "a.pt", state)
    assert torch.load(tmp_path / "a.pt") == state


def test_what_we_write_comes_back_exactly(tmp_path):
    relume.save(tmp_path / "a.pt", awkward_state(), metadata={"step": 3})
    assert_exact(found := relume.load(tmp_path / "a.pt"), awkward_state())
    assert found["embed"] is found["head"]
    assert relume.open(tmp_path / "a.pt").metadata == {"step": 3}


def test_a_flipped_bit_in_our_own_file_never_gives_a_wrong_value(tmp_path):
    relume.save(file := tmp_path / "a.pt", state := {"w": np.arange(2.0), "r": range(2)})
    for _ in each_flip(file):
        assert_exact_or_refused(file, state)


# torch 2.7 has no float4.
RAW_DTYPE = getattr(torch, "float4_e2m1fn_x2", torch.uint4)


@pytest.mark.parametrize("values", [np.zeros(1, ml_dtypes.int4), torch.empty(1, dtype=RAW_DTYPE)])
def test_a_dtype_that_it_cannot_keep_is_refused_by_path(tmp_path, values):
    with pytest.raises(relume.UnsupportedError, match="layer/w"):
        relume.save(tmp_path / "a.pt", {"layer": {"w": values}})


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, [] if parent else [Node(self)]


def test_an_object_whose_parts_point_back_at_it_spoils_nothing(save, monkeypatch):
    monkeypatch.setattr(Node, "__module__", "__main__")
    monkeypatch.setattr("__main__.Node", Node, raising=False)
    path = save({"tree": Node(), "weight": torch.ones(2)})
    got = relume.restore(path, {"tree": None, "weight": torch.zeros(2)})
    assert got["tree"] == {"parent": None, "children": [{"parent": None, "children": []}]}
    assert got["weight"].tolist() == [1, 1]


class Doubling(torch.nn.Linear):
    """Its version 2 stores twice what version 1 did."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = 2 * state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize(("kind", "factor"), [(torch.nn.Linear, 2), (Doubling, 1)])
def test_the_versions_of_modules_pass_between_torch_and_relume(save, tmp_path, kind, factor):
    saved, by_torch = (torch.nn.Sequential(layer(1, 1)) for layer in (kind, Doubling))
    by_relume = relume.restore(save(saved.state_dict()), torch.nn.Sequential(Doubling(1, 1)))
    relume.save(tmp_path / "own.pt", {"model": saved})
    by_torch.load_state_dict(torch.load(tmp_path / "own.pt")["model"])
    assert by_relume[0].weight == by_torch[0].weight == factor * saved[0].weight


@pytest.mark.parametrize(
    ("shape", "limit"), [((1 << 27,), "limit of 256 MiB"), ((1,) * 33, "limit of 32")]
)
def test_a_tensor_past_a_limit_is_no_damage(path, shape, limit):
    torch.save({"a": torch.ones(1).expand(shape)}, path)
    with pytest.raises(relume.UnsupportedError, match=limit):
        relume.load(path)
