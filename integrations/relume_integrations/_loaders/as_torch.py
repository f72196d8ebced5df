"""Asks torch's backend about an object that this plugin has claimed before it."""

from functools import cache

import relume
from relume.plugin import Branch, Framework


def describe_as_torch(value: object) -> Branch:
    branch = _framework().describe(value)
    assert isinstance(branch, Branch)
    return branch


@cache
def _framework() -> Framework:
    specs = (spec for backend in relume.backends().values() for spec in backend.frameworks)
    framework: Framework = next(spec for spec in specs if spec.name == "torch").load()
    return framework
