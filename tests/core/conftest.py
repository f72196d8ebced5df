import pytest

import toy_framework
from relume.plugin import register


@pytest.fixture(autouse=True, scope="module")
def _toy_framework():
    unregister = register("toy", toy_framework)
    yield
    unregister()
