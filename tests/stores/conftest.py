"""Each test runs on the stores that RELUME_TEST_STORES names, or else on S3 alone."""

import itertools
import os

import fsspec
import pytest
import s3fs

import store_servers
from command_fixtures import ok, run  # noqa: F401

_folders = itertools.count()


def pytest_generate_tests(metafunc):
    protocols = os.environ.get("RELUME_TEST_STORES", "s3").split()
    metafunc.parametrize("service", protocols, indirect=True, scope="session")


def pytest_collection_modifyitems(items):
    """A test that is marked `only_on` has no case for the other stores."""

    def applies(item):
        mark = item.get_closest_marker("only_on")
        return not mark or item.callspec.params["service"] in mark.args

    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def service(request, tmp_path_factory):
    with store_servers.serve(request.param, tmp_path_factory.mktemp(request.param)) as service:
        yield service


@pytest.fixture
def store(service):
    """A client that does not go through the proxy."""
    return service.client


@pytest.fixture(autouse=True)
def proxy(service, monkeypatch):
    service.proxy.reset()
    monkeypatch.setitem(fsspec.config.conf, service.protocol, service.options())
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    return service.proxy


@pytest.fixture
def url(service):
    # adlfs, as the tests' own client, takes brackets in a first folder for an address.
    return f"{service.protocol}://bucket/cases/{next(_folders)} [a]"
