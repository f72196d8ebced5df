"""Makes what Hypothesis generates depend on the seed alone.

This is the only module that uses a private name of Hypothesis.
"""

from contextlib import suppress
from importlib import import_module

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity


def settings_for(examples: int) -> hypothesis.settings:
    """Give every setting, so that no profile that something has loaded can weaken a clause."""
    return hypothesis.settings(
        max_examples=examples,
        stateful_step_count=8,
        phases=[Phase.generate, Phase.shrink],
        derandomize=False,
        database=None,
        deadline=None,
        backend="hypothesis",
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
        report_multiple_bugs=False,
        print_blob=False,
    )


def ignore_local_constants() -> None:
    """Keep the literals of imported modules out of the examples.

    Hypothesis harvests the numbers and text in every imported module that is outside site-packages,
    and now and then draws one. So one more import, or an edit to a backend, would change what a
    seed gives. No setting turns that off.
    """
    # Older releases harvest nothing, and lack these names. Should a later one move them, a verdict
    # is still sound, and only less repeatable.
    with suppress(ImportError, AttributeError):
        providers = import_module("hypothesis.internal.conjecture.providers")
        nothing = type(providers._local_constants)()
        providers.CONSTANTS_CACHE.cache.clear()
        vars(providers)["_get_local_constants"] = lambda: nothing
