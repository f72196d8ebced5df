"""A device's generator follows the work to whichever device it resumes on."""

import warnings

import pytest
import torch
from simulator.runtime import devices_with_a_context

import relume
from gpu_support import NEEDS_CUDA
from torch_support import launch

pytestmark = NEEDS_CUDA


@pytest.fixture(autouse=True)
def on_the_first_device():
    yield
    torch.cuda.set_device(0)


@pytest.fixture
def work_on(monkeypatch):
    """Stand for a new process, which has tensors on these devices and none of other tests'."""

    def start(devices, current):
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index: int(index in devices))
        torch.cuda.set_device(current)
        torch.manual_seed(len(devices) + current)

    return start


def draw(devices):
    """Each device draws another number of times, so that no two generators are alike."""
    return [
        [torch.rand(2, device=f"cuda:{device}").tolist() for _ in range(times)]
        for times, device in enumerate(devices, 1)
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("before", "current_before", "after", "current_after"),
    [
        pytest.param([1], 1, [5], 5, id="set_device"),
        pytest.param([0], 0, [5], 5, id="from the first"),
        pytest.param([5], 5, [0], 0, id="to the first"),
        pytest.param([1], 0, [5], 0, id="no set_device"),
        pytest.param([0], 0, [5], 0, id="no set_device, from the first"),
        pytest.param([1, 0], 1, [5, 0], 5, id="a stray tensor"),
        pytest.param([0, 1], 0, [4, 5], 4, id="two devices move"),
        pytest.param([0, 1], 0, [0, 1], 1, id="two devices stay"),
    ],
)
def test_the_draws_go_on(path, work_on, before, current_before, after, current_after):
    work_on(before, current_before)
    draw(before)
    relume.save(path, {"rng": relume.RNG()})
    expected = draw(before)
    work_on(after, current_after)
    relume.restore(path, {"rng": relume.RNG()})
    assert draw(after) == expected


def test_a_checkpoint_that_noted_no_devices_goes_by_which_has_drawn(path, work_on):
    work_on([1], 1)
    draw([1])
    relume.save(path, {"rng": relume.RNG()})
    expected = draw([1])
    with relume.open(path) as checkpoint:
        tree = checkpoint.record.tree
        del tree["rng"].values[0]["torch"]["cuda_use"]
        relume.save(released := path.with_name("released"), tree)
    work_on([5], 5)
    relume.restore(released, {"rng": relume.RNG()})
    assert draw([5]) == expected


@pytest.mark.filterwarnings("error")
def test_a_process_that_sees_only_its_own_device_loses_nothing(path, work_on, monkeypatch):
    work_on([3], 3)
    draw([3])
    relume.save(path, {"rng": relume.RNG()})
    expected = draw([3])
    work_on([0], 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    relume.restore(path, {"rng": relume.RNG()})
    assert draw([0]) == expected


def resume_in_a_new_process(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        relume.restore(path, {"rng": relume.RNG()})
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(5)
    state = {"w": torch.ones(3, device="cuda"), "rng": relume.RNG()}
    relume.restore(path, {"rng": relume.RNG()})
    drawn = draw([5])
    with relume.Run(path.with_name("run")) as run:
        run.save(1, state, trainable=[], omit=["w"])
        run.save(2, state)
        run.resume(state)
    relume.save(path.with_name("blocking"), state)
    return [str(warning.message) for warning in caught], drawn, devices_with_a_context()


def test_a_restore_before_set_device_warns_and_no_other_device_is_started(path, work_on):
    work_on([1], 1)
    draw([1])
    relume.save(path, {"rng": relume.RNG()})
    [([warning], drawn, started)] = launch(1, resume_in_a_new_process, path)
    assert "call torch.cuda.set_device before the restore" in warning
    assert drawn == draw([1])
    assert started == [5]
