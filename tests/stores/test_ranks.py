"""Jobs of several ranks on an object store."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import relume
import store_servers
import toy_framework
from fsdp_job import assert_resumes_exactly
from relume.plugin import register
from thread_ranks import Job


def test_an_fsdp2_job_is_killed_on_four_ranks_and_resumed_on_three(service, url, tmp_path):
    prepare = partial(store_servers.configure, service.protocol, service.options())
    assert_resumes_exactly([url] * 4, tmp_path, prepare)
    # A manifest and three data files in each step, and nothing of the killed save.
    assert service.entries(url) == ["step-5", "step-6"]
    assert [len(service.names(f"{url}/step-{step}")) for step in (5, 6)] == [4, 4]


@pytest.fixture
def toy():
    unregister = register("toy", toy_framework)
    yield
    unregister()


def requests_of_a_resume(proxy, url, size, replicas=0, **options):
    whole = np.arange(48.0)

    def state(rank, scale):
        shards = {f"w{i}": toy_framework.shard(whole * scale, rank, size) for i in range(32)}
        return shards | {f"r{i}": whole * scale + i for i in range(replicas)}

    def save(rank, group):
        relume.Run(url, group=group, background=False).save(1, state(rank, 1))

    def resume(rank, group):
        return relume.Run(url, group=group, **options).resume(state(rank, 0))[1]["w31"].values

    Job(size).run(save)
    proxy.reset()
    assert np.array_equal(np.concatenate(Job(size).run(resume)), whole)
    on_data = Counter(each.method for each in proxy.requests if ".safetensors" in each.path)
    return len(proxy.requests), on_data


@pytest.mark.only_on("s3")
@pytest.mark.usefixtures("toy")
def test_the_requests_of_a_resume_grow_with_the_ranks_and_not_with_their_square(proxy, url):
    totals = {}
    for size in (4, 16):
        totals[size], on_data = requests_of_a_resume(proxy, f"{url}/run-of-{size}", size)
        # A rank reads its own file once, and restores from what it has verified.
        assert on_data == {"HEAD": size, "GET": size}
    assert totals[16] <= 4 * totals[4]


@pytest.mark.only_on("s3")
@pytest.mark.usefixtures("toy")
@pytest.mark.parametrize("background", [True, False])
def test_a_file_is_looked_at_once_though_every_rank_reads_replicas_from_it(proxy, url, background):
    _, on_data = requests_of_a_resume(proxy, url, 8, replicas=16, background=background)
    assert on_data["HEAD"] == 8
    assert on_data["GET"] <= 8 + 8 * 8
