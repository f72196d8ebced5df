"""How paths are spelt, and what a pattern or a prefix covers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relume
from exact_trees import portrait
from relume.plugin import spell

key = st.one_of(
    st.text('a0./*%"<>-2F \n', max_size=3),
    st.sampled_from([0, -1, None, True, 0.5, b"a", ("a",), "None", "<None>", "<True>", "%2F"]),
)


@settings(max_examples=40)
@given(st.lists(st.lists(key, max_size=3).map(tuple), min_size=20, max_size=40))
def test_no_two_paths_share_a_spelling_and_each_is_printable(paths):
    spelt = {}
    for keys in paths:
        assert spell(keys).isprintable()
        assert spelt.setdefault(spell(keys), portrait(keys)) == portrait(keys)


def test_ordinary_names_are_spelt_as_they_are():
    assert spell(["model", "blocks.0.attn.weight"]) == "model/blocks.0.attn.weight"
    assert spell(["params", "layer_0", "kernel"]) == "params/layer_0/kernel"
    assert spell(["opt", 0, "0.weight", "größe"]) == "opt/0/0.weight/größe"


def tree():
    names = ["q.weight", "q.lora.a", "q.lora_b", "k.1.weight", "k.10.weight"]
    return {
        "model": {name: np.zeros(1) for name in names},
        "model2": {"lora": {"a": np.zeros(1)}, "w[0]": np.zeros(1), "w0": np.zeros(1)},
        "layers": [np.zeros(1), {"0": np.zeros(1)}],
    }


def covered(path, *patterns):
    relume.save(path, tree(), trainable=patterns)
    return [name for name, leaf in relume.open(path).leaves.items() if leaf.trainable]


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("model2", "model2/lora/a model2/w[0] model2/w0"),
        ("model/q", "model/q.weight model/q.lora.a model/q.lora_b"),
        ("model/q.weight", "model/q.weight"),
        ("model.q.weight", "model/q.weight"),
        ("model/k.1", "model/k.1.weight"),
        ("model/k/*/weight", "model/k.1.weight model/k.10.weight"),
        ("**/lora/**", "model/q.lora.a model2/lora/a"),
        ("**/lora", "model/q.lora.a model2/lora/a"),
        ("**/lora*", "model/q.lora.a model/q.lora_b model2/lora/a"),
        ("**/*_b", "model/q.lora_b"),
        ("*/lora", "model2/lora/a"),
        ("**/weight", "model/q.weight model/k.1.weight model/k.10.weight"),
        ("model/**/a", "model/q.lora.a"),
        ("model2/**/w0", "model2/w0"),
        ("**/model2/w0", "model2/w0"),
        ("model2/w[0]", "model2/w[0]"),
        ("layers/0", "layers/0"),
        ("layers/1/0", 'layers/1/"0"'),
    ],
)
def test_what_a_pattern_covers(path, pattern, paths):
    assert covered(path, pattern) == paths.split()


@pytest.mark.parametrize("pattern", ["**", "*", ""])
def test_a_pattern_can_cover_everything(path, pattern):
    assert len(covered(path, pattern)) == 10


@pytest.mark.parametrize("pattern", ["mod", "lora", "model/weight", "**/lor", "model/q.weight/x"])
def test_a_pattern_that_matches_nothing_is_an_error_even_beside_one_that_does(path, pattern):
    relume.save(path, tree())
    with pytest.raises(relume.ContractError, match="matches nothing") as caught:
        relume.restore(path, tree(), keep=["layers", pattern])
    assert repr(pattern) in str(caught.value)


def test_one_pattern_may_be_given_as_text(path):
    relume.save(path, tree())
    assert relume.check(path, tree(), keep="layers/0").kept == ["layers/0"]


def test_a_pattern_that_names_two_different_paths_is_ambiguous(path):
    state = {"a.b": np.zeros(1), "a": {"b": np.zeros(1)}}
    relume.save(path, state)
    with pytest.raises(relume.ContractError, match="ambiguous"):
        relume.restore(path, state, keep=["a.b"])


@settings(max_examples=25)
@given(st.lists(key, min_size=1, max_size=3))
def test_the_path_of_any_leaf_works_as_its_pattern_and_prefix(tmp_path_factory, keys):
    path, state = tmp_path_factory.getbasetemp() / "any-path", np.ones(1)
    for name in reversed(keys):
        state = {name: state, "other": np.zeros(1)}
    relume.save(path, state, overwrite=True)
    assert relume.open(path).read(spell(keys)) == [1]
    assert relume.check(path, state, keep=[spell(keys)]).kept == [spell(keys)]


def test_a_name_from_a_file_cannot_drive_the_terminal(path):
    relume.save(path, {"model": {"w": np.ones(1), "\x1b[2J\r\u202e": np.ones(1)}})
    text = str(relume.check(path, {"model": {"w": np.ones(1)}}))
    assert "%1B" in text and all(line.isprintable() for line in text.split("\n"))
