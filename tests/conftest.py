import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before any framework is imported, and inherited by the processes that tests start.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # This imports NumPy, which must come after the environment is set.
    from relume_conformance._harness.generation import ignore_local_constants

    ignore_local_constants()


@pytest.fixture
def path(tmp_path):
    """A place where there is no checkpoint yet."""
    return tmp_path / "checkpoint"


@pytest.fixture
def without_waiting_for_the_disk(monkeypatch):
    """For tests of many saves. Only a real loss of power could tell, and a busy disk is slow."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(scope="session")
def samples():
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample checkpoints are not beside this checkout, in ../shared/samples")
    return folder
