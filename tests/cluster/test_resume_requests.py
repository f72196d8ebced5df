"""What a resume costs S3, as a proxy counts it."""

from collections import Counter

import fsspec
import numpy as np
import pytest
import s3fs

import relume
import s3_server
import toy_framework
from loopback_server import Proxy
from relume.plugin import register
from thread_ranks import Job


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    unregister = register("toy", toy_framework)
    with s3_server.serve(tmp_path) as port, Proxy(port) as proxy:
        s3_server.make_bucket(s3fs.S3FileSystem(**s3_server.client_options(port)), "bucket")
        monkeypatch.setitem(fsspec.config.conf, "s3", s3_server.client_options(proxy.port))
        yield proxy
        proxy.shutdown()
    unregister()


def requests_of_a_resume(proxy, size):
    url, whole = f"s3://bucket/run-of-{size}", np.arange(48.0)

    def state(rank, scale):
        return {f"w{i}": toy_framework.shard(whole * scale, rank, size) for i in range(32)}

    def save(rank, group):
        relume.Run(url, group=group, background=False).save(1, state(rank, 1))

    def resume(rank, group):
        return relume.Run(url, group=group).resume(state(rank, 0))[1]["w31"].values

    Job(size).run(save)
    proxy.reset()
    assert np.array_equal(np.concatenate(Job(size).run(resume)), whole)
    on_data = Counter(each.method for each in proxy.requests if ".safetensors" in each.path)
    return len(proxy.requests), on_data


def test_requests_grow_with_the_ranks_and_not_with_their_square(proxy):
    totals = {}
    for size in (4, 16):
        totals[size], on_data = requests_of_a_resume(proxy, size)
        # A rank reads its own file once, and restores from what it has verified.
        assert on_data == {"HEAD": size, "GET": size}
    assert totals[16] <= 4 * totals[4]
