import relume
from tools_support import data_file, state


def line_of(text, word):
    return next(line.split() for line in text.splitlines() if word in line)


def test_inspect_shows_shapes_sizes_counts_and_marks(ok):
    relume.save("c", state(), trainable=["model/blocks"], metadata={"note": "first"})
    out = ok("inspect", "c").out
    assert "5 arrays, 8.1 kB, 2.0K parameters (8 trainable)" in out
    assert "note='first'" in out
    assert line_of(out, "embed") == ["embed", "float32[100,", "20]", "2.0K", "8.0", "kB", "frozen"]
    assert line_of(out, "blocks.1.w")[-1] == "trainable"
    assert "model/head is tied to model/embed" in out
    assert line_of(out, "step") == ["step", "7"]


def test_inspect_counts_dots_as_levels(ok):
    relume.save("c", state())
    assert "embed" not in ok("inspect", "c", "--depth", 1).out
    assert line_of(ok("inspect", "c", "--depth", 2).out, "blocks")[:3] == [
        "blocks.*",
        "2",
        "arrays",
    ]


def test_inspect_as_json(ok):
    relume.save("c", state() | {"best": float("nan")}, trainable=["model/blocks"], omit=["model"])
    report = ok("inspect", "c", "--json").json
    model, _, step, best = report["items"]
    head = model["items"][-1]
    assert (report["format"], report["parameters"], report["trainable"]) == ("relume", 2008, 8)
    assert (head["shape"], head["tied_to"], head["omitted"]) == ([100, 20], "model/embed", True)
    assert (model["bytes"], step["value"], best["value"]) == (64, 7, "nan")


def test_inspect_reads_no_data(ok):
    relume.save("c", state())
    data_file("c").unlink()
    assert "float32[100, 20]" in ok("inspect", "c").out
