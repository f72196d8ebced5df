"""The registry, with real entry points, and the events that it passes on."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import relume
from relume.plugin import Backend, Branch, Fields, FormatSpec, FrameworkSpec, hookimpl, register

PREAMBLE = "from relume.plugin import *\n"
DECLARE = PREAMBLE + "@hookimpl\ndef relume_backend():\n    return "
PLUGINS = {
    "sound": DECLARE + "Backend(api=1)",
    "broken": "import a_module_that_is_absent",
    "exits": "raise SystemExit('no licence')",
    "future": DECLARE + "Backend(api=99)",
    "future_fields": DECLARE + "Backend(api=2, stores=())",
    "returns_junk": DECLARE + "42",
    "holds_junk": DECLARE + "Backend(api=1, formats=('relume',))",
    "misspelt": PREAMBLE + "@hookimpl\ndef relume_save_comitted(path): ...",
    "wrong_argument": PREAMBLE + "@hookimpl\ndef relume_save_started(pth): ...",
    "twice": DECLARE + "Backend(api=1)",
}
PROBE = """
import json, sys, numpy, relume
errors = {name: backend.error for name, backend in relume.backends().items()}
relume.save("checkpoint", {"w": numpy.ones(2), "rng": relume.RNG()})
relume.restore("checkpoint", {"w": numpy.zeros(2), "rng": relume.RNG()})
try:
    relume.save("other", {}, format="broken")
except relume.UnsupportedError as error:
    refusal = str(error)
loaded = relume.load("checkpoint")["w"].tolist()
print(json.dumps(dict(errors=errors, refusal=refusal, loaded=loaded, modules=[*sys.modules])))
"""


def install(site, distribution, name):
    info = site / f"{distribution}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[relume.backends]\n{name} = plugin_{name}\n")


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, source in PLUGINS.items():
        (site / f"plugin_{name}.py").write_text(source)
        install(site, f"maker_of_{name}", name)
    install(site, "rival", "twice")
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", PROBE], cwd=site, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_faulty_plugins_do_not_stop_the_others(probed):
    sound = {name for name, error in probed["errors"].items() if error is None}
    assert sound >= {"sound", "safetensors", "torch_fsdp", "jax_orbax", "tf", "pickle"}
    assert probed["loaded"] == [1, 1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken", "a_module_that_is_absent"),
        ("exits", "no licence"),
        ("future", "upgrade relume"),
        ("future_fields", "stores"),
        ("returns_junk", "unusable"),
        ("holds_junk", "unusable"),
        ("misspelt", "relume_save_comitted"),
        ("wrong_argument", "pth"),
        ("twice", "rival"),
    ],
)
def test_a_faulty_plugin_has_an_error_that_names_it_and_the_cause(probed, name, cause):
    assert name in probed["errors"][name] and cause in probed["errors"][name]


def test_asking_for_what_a_broken_plugin_may_offer_shows_its_error(probed):
    assert "a_module_that_is_absent" in probed["refusal"]


def test_listing_saving_and_restoring_import_no_framework(probed):
    heavy = {
        "torch",
        "jax",
        "flax",
        "orbax",
        "tensorflow",
        "keras",
        "hypothesis",
        "typer",
        "fsspec",
    }
    assert not heavy & {*probed["modules"]}


def test_backends_says_what_each_can_do():
    formats = {spec.name: spec for spec in relume.backends()["safetensors"].formats}
    assert formats["relume"].available
    assert formats["relume"].capabilities >= {"write", "overwrite", "contract", "sharded"}


@pytest.fixture
def plug():
    undo = []

    def add(name, **roles):
        declare = hookimpl(lambda: Backend(api=1, **roles))
        undo.append(register(name, type("Plugin", (), {"relume_backend": staticmethod(declare)})))

    yield add
    for unregister in undo:
        unregister()


def test_a_name_is_registered_once(plug):
    with pytest.raises(relume.Error, match="safetensors"):
        plug("safetensors")


def test_two_plugins_that_offer_one_format_are_both_named(plug, path):
    for name in ("one", "two"):
        plug(name, formats=(FormatSpec(name="zip", factory=object, recognise=lambda _: 0),))
    with pytest.raises(relume.UnsupportedError, match=r"one, two.*zip"):
        relume.save(path, {}, format="zip")


def test_a_format_whose_library_is_absent_says_what_to_install(plug, path):
    needs = {"requires": ("absent_library",), "extra": "zip[all]", "capabilities": {"write"}}
    plug("zip", formats=(FormatSpec(name="zip", factory=object, recognise=lambda _: 0, **needs),))
    with pytest.raises(relume.UnsupportedError, match=r"install zip\[all\]"):
        relume.save(path, {}, format="zip")


@pytest.mark.parametrize("error", [ZeroDivisionError, IsADirectoryError])
def test_a_recogniser_that_fails_does_not_stop_the_other_formats(plug, path, error):
    def recognise(location):
        raise error

    plug("zip", formats=(FormatSpec(name="zip", factory=object, recognise=recognise),))
    relume.save(path, {"step": 1})
    assert relume.load(path) == {"step": 1}


def test_a_framework_that_fails_to_load_does_not_stop_other_states(plug, path):
    plug("bad", frameworks=(FrameworkSpec(name="bad", factory=lambda: 1 / 0, modules=("bad",)),))
    relume.save(path, {"w": np.ones(1)})
    # Its generators cannot be had, so RNG is refused as its objects are.
    for item in (type("Thing", (), {"__module__": "bad"})(), relume.RNG()):
        with pytest.raises(relume.UnsupportedError, match=r"bad.*ZeroDivisionError"):
            relume.save(path, {"item": item}, overwrite=True)


def test_the_most_derived_claim_comes_first_and_may_pass_an_object_on(plug, path):
    for name in ("lower", "upper"):

        def describe(value, name=name):
            if name != value.declined_by:
                return Branch(lambda scope: Fields(by=name), dict)

        framework = SimpleNamespace(describe=describe, random_state=lambda: None)
        spec = FrameworkSpec(name=name, factory=lambda made=framework: made, modules=(name,))
        plug(name, frameworks=(spec,))
    base = type("Base", (), {"__module__": "lower.layers", "declined_by": None})
    derived = type("Derived", (base,), {"__module__": "upper"})
    users = type("Users", (derived,), {})
    relume.save(path, [base(), users(), type("Odd", (derived,), {"declined_by": "upper"})()])
    assert [item["by"] for item in relume.load(path)] == ["lower", "upper", "lower"]


class Listener:
    def __init__(self):
        self.heard = []

    @hookimpl
    def relume_save_started(self, path, rank):
        self.heard.append(("started", path, rank, os.path.exists(path)))

    @hookimpl
    def relume_save_committed(self, path, nbytes):
        self.heard.append(("committed", nbytes, os.path.exists(f"{path}/manifest.json")))

    @hookimpl
    def relume_save_failed(self, error):
        self.heard.append(("failed", type(error)))

    @hookimpl
    def relume_restore_starting(self, path):
        self.heard.append(("starting", path))

    @hookimpl
    def relume_restore_finished(self, report):
        self.heard.append(("finished", report.kept))


@pytest.fixture
def heard():
    listener = Listener()
    unregister = register("listener", listener)
    yield listener.heard
    unregister()


def test_a_save_tells_of_its_start_and_then_of_its_commit_or_failure(path, heard):
    relume.save(path, {"w": np.ones(2)})
    assert heard == [("started", str(path), 0, False), ("committed", 16, True)]
    for state, kind in [({}, relume.ExistsError), (print, relume.UnsupportedError)]:
        with pytest.raises(kind):
            relume.save(path, state)
        assert heard[-2:] == [("started", str(path), 0, True), ("failed", kind)]


def test_a_restore_tells_of_its_start_and_of_its_success_and_a_dry_run_of_nothing(path, heard):
    relume.save(path, {"step": 1})
    heard.clear()
    relume.check(path, {"step": 0})
    relume.restore(path, {"step": 0}, keep=["step"])
    with pytest.raises(relume.ContractError):
        relume.restore(path, {"absent": 0})
    assert heard == [("starting", str(path)), ("finished", ["step"]), ("starting", str(path))]


def test_a_listener_that_fails_costs_no_checkpoint(path, heard, caplog):
    class Faulty:
        @hookimpl
        def relume_save_started(self):
            raise RuntimeError("the dashboard is down")

    unregister = register("faulty", Faulty())
    try:
        relume.save(path, {"step": 1})
    finally:
        unregister()
    assert [event[0] for event in heard] == ["started", "committed"]
    assert "faulty" in caplog.text and "the dashboard is down" in caplog.text
