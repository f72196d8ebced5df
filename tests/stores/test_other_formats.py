"""The folders of Orbax and DCP, read where they are."""

import warnings

import numpy as np
import pytest

import relume
from relume.plugin import Location
from store_states import MIB


def by_orbax(folder, steps):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(folder) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave(state_at(step)))


def by_dcp(folder, steps):
    import torch
    import torch.distributed.checkpoint as dcp

    for step in steps:
        state = {name: torch.from_numpy(array) for name, array in state_at(step).items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id=folder / f"iter_{step}")


def state_at(step):
    noise = np.random.default_rng(step).integers(0, 2**62, 4 * MIB // 8 if step == 7 else 500)
    return {"w": np.full(100, step), "noise": noise}


def upload(service, folder, url):
    files = [file for file in folder.rglob("*") if file.is_file()]
    service.put_all({f"{url}/{file.relative_to(folder)}": file.read_bytes() for file in files})


EITHER = pytest.mark.parametrize(("write", "format"), [(by_orbax, "orbax"), (by_dcp, "dcp")])


@EITHER
@pytest.mark.filterwarnings("error::relume.InexactWarning")
def test_a_run_takes_over_and_its_saves_stay_cheap(service, url, proxy, tmp_path, write, format):
    write(tmp_path, steps := [10, 20, 30, 40, 50, 60])
    upload(service, tmp_path, url)
    theirs = service.client.find(url)
    with relume.Run(url, keep_last=1, background=False) as run:
        assert [(each.step, each.format) for each in run.history()] == [(n, format) for n in steps]
        step, state = run.resume(state_at(0))
        assert step == 60
        np.testing.assert_equal(state, state_at(60))
        assert relume.load(run.path(10))["w"][0] == 10
        for step in (61, 62):
            proxy.reset()
            run.save(step, state_at(step))
            assert len(proxy.requests) <= 40
    assert run.steps() == [*steps, 62] and set(theirs) < set(service.client.find(url))


@EITHER
def test_one_item_is_read_without_the_rest_and_an_outage_is_no_damage(
    service, url, proxy, tmp_path, write, format
):
    write(tmp_path, [7])
    upload(service, tmp_path, url)
    with relume.open(url) as checkpoint:
        assert checkpoint.read("w").tolist() == [7] * 100
        reads = [r for r in proxy.requests if {"range", "x-ms-range"} & r.headers.keys()]
        is_data = [r for r in reads if "/d/" in service.name_in(r) or "distcp" in r.path]
        assert 0 < sum(len(service.range_of(read)) for read in is_data) < 3 * MIB
        proxy.rule = lambda request: (403, "AccessDenied")
        with pytest.raises(PermissionError):
            checkpoint.read("noise")
        proxy.reset()
        assert np.array_equal(checkpoint.read("noise"), state_at(7)["noise"])


@EITHER
def test_a_step_that_has_lost_its_data_is_passed_over(service, url, tmp_path, write, format):
    write(tmp_path, [1, 2])
    upload(service, tmp_path, url)
    newest = Location(relume.Run(url).path(2))
    for path in service.client.find(str(newest)):
        if "/d/" in path or path.endswith(".distcp"):
            service.client.rm_file(path)
    with pytest.warns(UserWarning, match="step 2"):
        assert relume.Run(url).resume(state_at(0))[0] == 1
