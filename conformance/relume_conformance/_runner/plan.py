"""Lists the tasks for a backend, or says why it cannot be tested."""

import os
from importlib.util import find_spec

import relume
from relume_conformance._harness.errors import CannotRun
from relume_conformance._harness.subject import Subject, roles
from relume_conformance._runner.report import Task

DEFAULT_SEED = 0
DEFAULT_EXAMPLES = 20
MIN_EXAMPLES = 10


def plan(backend: str, seed: int | None, examples: int | None) -> list[Task]:
    seed = DEFAULT_SEED if seed is None else seed
    examples = DEFAULT_EXAMPLES if examples is None else examples
    if examples < MIN_EXAMPLES:
        raise CannotRun(f"{examples} examples prove too little; ask for {MIN_EXAMPLES} or more")
    if os.name != "posix":
        raise CannotRun(
            "the suite kills processes and limits file sizes, so it needs a POSIX system"
        )
    if not find_spec("hypothesis"):
        raise CannotRun("the suite needs Hypothesis; install relume[conformance]")
    # The clauses import Hypothesis, which is optional.
    from relume_conformance._clauses.catalogue import CLAUSES

    return [
        Task(
            backend=backend,
            role=subject.role,
            name=subject.name,
            clause=clause.number,
            title=clause.title,
            seed=seed,
            examples=examples,
        )
        for subject in [Subject(backend, "plugin", backend), *_available_roles(backend)]
        for clause in CLAUSES.values()
        if clause.role == subject.role
    ]


def _available_roles(backend: str) -> list[Subject]:
    try:
        installed = relume.backends()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise CannotRun(f"a plugin raised {error!r} as it was loaded") from error
    if backend not in installed:
        raise CannotRun(f"no backend is named {backend!r}; choose from {', '.join(installed)}")
    for subject in roles(backend):
        spec = subject.spec
        if not spec.available:
            needs = " and ".join(spec.requires)
            raise CannotRun(f"{backend!r} needs {needs}; install {spec.extra or needs}")
    return roles(backend)
