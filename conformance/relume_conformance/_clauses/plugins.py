"""Clauses on a plugin as a whole."""

import subprocess
import sys

import numpy as np

import relume
from relume_conformance._harness.compare import require
from relume_conformance._harness.subject import CAPABILITIES, Subject, roles
from relume_conformance._harness.trial import Trial

_METHODS = {
    "format": ["open"],
    "framework": ["describe", "create", "random_state"],
    "group": ["connect"],
}
_DTYPE_FLOOR = {"framework": ["float16", "float32", "int32"], "format": ["float32"]}
_LIST_IMPORTS = """
import sys, importlib.metadata, relume.plugin
before = set(sys.modules)
for point in importlib.metadata.entry_points(group="relume.backends", name=sys.argv[1]):
    point.load().relume_backend()
print(*(set(sys.modules) - before))
"""


def offers_roles(trial: Trial) -> None:
    def check() -> None:
        name = trial.subject.backend
        require(name in relume.backends(), "a new process cannot find it; give it an entry point")
        error = relume.backends()[name].error
        require(error is None, str(error))
        offered = roles(name) or relume.backends()[name].layouts
        require(offered, "it offers no Framework, Format or Group, so nothing can be tested")
        taken = [(one.role, one.name) for backend in relume.backends() for one in roles(backend)]
        for own in roles(name):
            times = taken.count((own.role, own.name))
            require(times == 1, f"more than one {own.role} is named {own.name!r}")

    trial.once(check)


def declarations_hold(trial: Trial) -> None:
    def check(subject: Subject) -> None:
        spec, role = subject.spec, subject.role
        unknown = sorted(set(spec.capabilities) - set(CAPABILITIES[role]))
        require(not unknown, f"a {role} has no such capabilities as {unknown}")
        implementation = subject.implementation
        methods = list(_METHODS[role])
        if subject.declares("write"):
            methods.append("write")
        for name in methods:
            require(callable(getattr(implementation, name, None)), f"it has no method {name}")
        if subject.declares("write"):
            return
        idle = sorted({"overwrite", "contract", "sharded"} & set(spec.capabilities))
        require(not idle, f"{idle} cannot be shown of a format that does not declare write")
        if role == "framework" and not hasattr(subject.kit, "array"):
            require(not spec.capabilities, "its kit makes no arrays, so it can show no capability")
            return
        held = [np.dtype(dtype).name for dtype in getattr(subject.kit, "dtypes", ())]
        for name in _DTYPE_FLOOR.get(role, ()):
            require(name in held, f"its kit's dtypes must include {name}")

    trial.each(roles(trial.subject.backend), check)
    if not trial.ran:
        trial.not_shown.append("it has only layouts")


def layouts_pass_on(trial: Trial) -> None:
    def check(name: str) -> None:
        found = specs[name].load().layout(object(), {})
        require(found is None, f"the layout {name!r} answers for a model of no library")

    specs = {spec.name: spec for spec in relume.backends()[trial.subject.backend].layouts}
    trial.each([name for name, spec in specs.items() if spec.available], check)
    if absent := [name for name, spec in specs.items() if not spec.available]:
        trial.not_shown.append(f"the layouts {absent}, whose libraries are not installed")
    if not specs:
        trial.undeclared = "layouts"


def imports_no_framework(trial: Trial) -> None:
    def check() -> None:
        name = trial.subject.backend
        run = subprocess.run([sys.executable, "-c", _LIST_IMPORTS, name], capture_output=True)
        require(run.returncode == 0, run.stderr.decode(errors="replace")[-1000:])
        needed = {module for subject in roles(name) for module in subject.spec.requires}
        heavy = sorted(needed & set(run.stdout.decode().split()))
        require(not heavy, f"loading the entry point imports {heavy}; name factories as text")

    trial.once(check)
