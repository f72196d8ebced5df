"""Each rank has a mount of its own, which remembers names, their absence and sizes, as NFS does."""

import pytest

import mounts
from fsdp_job import assert_resumes_exactly


@pytest.fixture
def cluster(tmp_path):
    with mounts.cluster(tmp_path, mounts.bindfs, 2) as made:
        yield made


def test_an_fsdp2_job_is_killed_on_four_machines_and_resumed_on_three(tmp_path):
    with mounts.cluster(tmp_path, mounts.bindfs, 4) as cluster:
        assert_resumes_exactly([cluster.path / "run"] * 4, tmp_path, cluster.enter)
    assert sorted(each.name for each in (cluster.server / "run").iterdir()) == ["step-5", "step-6"]
