"""Weights that another library finds by name in a checkpoint's folder."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import relume

INDEX, FILE = "model.safetensors.index.json", "adapter/adapter_model.safetensors"
NAMES = {"head": "model/tied", "nothing": "model/empty", "b": "model/b"}


def save(path, file, names=NAMES, value=1.0, **options):
    weight = np.full((2, 3), value)
    model = {"w": weight, "tied": weight, "empty": np.ones((0, 2)), "b": np.ones(3, np.int8)}
    state = {"model": model, "optimizer": np.zeros(4)}
    relume.save(path, state, metadata={"relume.weights": {file: names}}, **options)


def test_an_index_leads_to_a_file_with_only_the_weights(path):
    save(path, INDEX)
    (file,) = set(json.loads((path / INDEX).read_text())["weight_map"].values())
    weights = load_file(path / file)
    assert {name: x.tolist() for name, x in weights.items()} == {
        "head": [[1.0] * 3] * 2,
        "nothing": [],
        "b": [1] * 3,
    }
    assert relume.load(path)["model"]["w"].sum() == 6
    relume.open(path).verify()


def test_a_file_is_a_link_that_follows_an_overwrite_and_a_removal(path):
    save(path, FILE)
    save(path, FILE, value=2.0, overwrite=True)
    assert (path / FILE).stat().st_nlink == 2
    assert load_file(path / FILE)["head"].sum() == relume.load(path)["model"]["w"].sum() == 12
    relume.open(path).verify()
    relume.remove(path)
    assert not path.exists()


@pytest.mark.parametrize("is_remote", [False, True])
def test_it_is_a_copy_where_there_are_no_links(path, monkeypatch, is_remote):
    def refuse(*paths, **options):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    place = f"memory://{path}" if is_remote else path
    save(place, FILE)
    assert load(relume.open(place).files[FILE])["head"].sum() == 6


@pytest.mark.parametrize("names", [{"a": "model/gone"}, {"a": "model/w", "b": "model/tied"}])
def test_no_file_is_left_for_weights_that_cannot_all_be_given(path, names):
    save(path, INDEX, names, files={INDEX: b"from an earlier save"})
    assert not (path / INDEX).exists()
    assert relume.load(path)["model"]["w"].sum() == 6
