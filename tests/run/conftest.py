import pytest


@pytest.fixture
def folder(tmp_path):
    """A place where there is no run yet."""
    return tmp_path / "run"
