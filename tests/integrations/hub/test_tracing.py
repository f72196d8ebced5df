"""Each of transformers' conversions gives the same values through a `Source` as on tensors."""

from types import SimpleNamespace

import pytest

import relume

torch = pytest.importorskip("torch")
loading = pytest.importorskip("transformers.core_model_loading")

from relume_integrations._hub.tracing import Tracing, source_of, stand_in  # noqa: E402

OPTIONS = {"config": SimpleNamespace(num_attention_heads=2)}


@pytest.mark.parametrize(
    ("name", "arguments", "sources", "targets"),
    [
        ("Chunk", [-1], "a", "xy"),
        ("Concatenate", [1], "ab", "x"),
        ("Interleave", [1], "a", "x"),
        ("Transpose", [0, -1], "a", "x"),
        ("PermuteForRope", [], "a", "x"),
        ("SplitModulelist", [1], "a", ["x.*"]),
        ("ErnieFuseAndSplitTextVisionExperts", [], "ab", "x"),
        ("ErnieSplitAndDecoupleTextVisionExperts", [], "ab", ["x.*", "y.*"]),
    ],
)
def test_a_traced_conversion_agrees_with_the_real_one(path, name, arguments, sources, targets):
    def convert(tensors):
        inputs = {key: [tensors[key]] for key in sources}
        patterns = {"source_patterns": [*sources], "target_patterns": [*targets]}
        return getattr(loading, name)(*arguments).convert(inputs, **patterns, **OPTIONS)

    tensors = dict(zip("ab", torch.arange(96.0).view(2, 8, 6), strict=True))
    relume.save(path, tensors)
    with relume.open(path) as checkpoint:
        stand_ins = {key: stand_in(leaf) for key, leaf in checkpoint.leaves.items()}
        with Tracing():
            traced = convert(stand_ins)
        found = {key: checkpoint.read(source_of(made)).tolist() for key, made in traced.items()}
    assert found == {key: made.tolist() for key, made in convert(tensors).items()}


@pytest.mark.parametrize(
    "step", [lambda x: x * 2, lambda x: x[[1, 0]], lambda x: x.view(torch.int32), torch.zeros_like]
)
def test_what_does_more_than_rearrange_has_no_source(path, step):
    relume.save(path, {"a": torch.ones(2, 2)})
    with relume.open(path) as checkpoint:
        tensor = stand_in(checkpoint.leaves["a"])
    with Tracing():
        assert source_of(step(tensor).contiguous()) is None
