"""The notes that a release stored mean the same in every later one: no alarm, and no silence."""

import pytest

import relume
from version1_notes import nnx_state, torch_state
from version1_objects import EXTENDED
from version1_states import WEIGHT

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def test_a_torch_model_with_the_same_settings():
    model = relume.restore(EXTENDED / "notes-torch", torch_state(False))["model"]
    assert model.weight.tolist() == WEIGHT.tolist()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("temperature", "temperature was 0.5, and is 4.0"),
        ("gain", "gain was 2.0, and is 4.0"),
        ("shift", "shifts was an array with the checksum"),
    ],
)
def test_a_torch_model_with_another_setting(setting, message):
    with pytest.warns(relume.InexactWarning, match=message):
        relume.restore(EXTENDED / "notes-torch", torch_state(False, **{setting: 4.0}))


def test_an_nnx_state_with_the_same_settings():
    state = relume.restore(EXTENDED / "notes-nnx", nnx_state(False))
    model, optimizer = state["model"], state["optimizer"]
    assert (model.base[...].tolist(), model.lora[...].tolist()) == (WEIGHT.tolist(), [-0.25] * 2)
    assert (optimizer.step[...], optimizer.opt_state[0].trace["lora"][...].tolist()) == (1, [1, 1])
    assert state["average"].total.tolist() == [3, 3]


def test_an_nnx_model_without_the_optimizer_that_froze_its_base():
    model = relume.restore(EXTENDED / "notes-nnx", {"model": nnx_state(False)["model"]})["model"]
    assert model.base[...].tolist() == WEIGHT.tolist()


@pytest.mark.parametrize(("setting", "saved"), [("alpha", 16), ("decay", 0.5)])
def test_an_nnx_state_with_another_setting(setting, saved):
    with pytest.warns(relume.InexactWarning, match=f"{setting}.*{saved}"):
        relume.restore(EXTENDED / "notes-nnx", nnx_state(False, **{setting: 4}))
