"""A real job on each object store."""

from functools import partial

import pytest

import store_servers
from fsdp_job import assert_resumes_exactly


@pytest.mark.parametrize("protocol", store_servers.SERVICES)
def test_an_fsdp2_job_is_killed_on_four_ranks_and_resumed_on_three(protocol, tmp_path):
    url = f"{protocol}://bucket/run"
    with store_servers.serve(protocol, tmp_path) as service:
        prepare = partial(store_servers.configure, protocol, service.options())
        assert_resumes_exactly([url] * 4, tmp_path, prepare)
        # A manifest and three data files in each step, and nothing of the killed save.
        steps = [path.split("/")[2] for path in service.client.find(url)]
    assert steps == ["step-5"] * 4 + ["step-6"] * 4
