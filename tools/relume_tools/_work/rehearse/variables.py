"""Sorts what a script's variables hold by the kinds of state that scripts forget to save."""

import inspect
import re
import sys

from relume_tools._work.rehearse.contents import Label, is_users
from relume_tools._work.rehearse.evidence import GENERATORS, STATE, is_gradient
from relume_tools._work.rehearse.messages import Variable
from relume_tools._work.rehearse.survey import Node, Path, nodes, spell, survey
from relume_tools._work.rehearse.values import global_generators

_BY_CLASS = {
    "scheduler": re.compile(r"Scheduler$"),
    "optimizer": re.compile(r"Optimizer$"),
    "scaler": re.compile(r"GradScaler$"),
    "loader": re.compile(r"Loader|Sampler$|[iI]terator$|^(generator|cycle|count)$"),
    "weights": re.compile(r"^(Module|Layer)$|EMA|Ema|MovingAverage"),
}
_STANDS_APART = {
    "other": ("scheduler", "optimizer", "scaler", "loader", "generator"),
    "weights": ("scheduler", "optimizer", "scaler", "loader", "generator"),
    "saved": ("scheduler", "optimizer", "generator"),
}
"""Inside an object of each category, the objects that count for themselves."""
_AVERAGE = re.compile(r"(^|[_.])(ema|swa|shadow)($|[_.\[])", re.IGNORECASE)


def variables_of_callers(state: object) -> dict[str, Variable]:
    """Digest all that the calling frames hold, apart from the items of the state being saved."""
    generators = global_generators()
    root = survey({STATE: state}, {GENERATORS: generators, **_named_in_callers()})
    variables = {}
    holders: dict[Path, tuple[str, str]] = {(): ("", "other")}
    for node in nodes(root):
        if not node.path:
            continue
        holder, category = holders[node.path] = _holder(node, *holders[node.path[:-1]])
        if is_gradient(node.path):
            category = "gradient"
        # An object with no value of its own, such as a loader, is listed for being there.
        if (node.value or holder == spell(node.path)) and category != "saved":
            variables[spell(node.path)] = Variable(
                digest=node.value.digest if node.value else "",
                holder=holder,
                category=category,
                is_array=node.value is not None and node.value.kind == "array",
                is_internal=node.path[-1].kind == "internal",
            )
    if any("RNG" in node.classes for node in nodes(root.children[STATE])):
        return {name: one for name, one in variables.items() if one.category != "global"}
    return variables


def _holder(node: Node, outer: str, outer_category: str) -> tuple[str, str]:
    """Give the name and the category of the object that a node counts as a part of."""
    name, own = spell(node.path), _category(node)
    is_in_state = node.path[0] == STATE
    if node.path[0] == GENERATORS:
        return node.path[-1].name, "global"
    if is_in_state and all(label.kind == "item" for label in node.path):
        return name, "saved"
    if own and own in _STANDS_APART.get(outer_category, ()):
        return name, own
    if outer_category == "other" and (own or _AVERAGE.search(name)):
        return name, "weights"
    return outer or name, outer_category


def _category(node: Node) -> str | None:
    if node.value and node.value.kind == "generator":
        return "generator"
    for category, pattern in _BY_CLASS.items():
        if any(map(pattern.search, node.classes)):
            return category
    return None


def _named_in_callers() -> dict[Label, object]:
    named: dict[str, object] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_pythons = package in sys.stdlib_module_names and package != "__main__"
        if not (is_pythons or package in ("relume", "relume_tools", "pluggy")):
            own = frame.f_globals if is_users(frame.f_code) else {}
            named = own | dict(frame.f_locals) | named
    names = sorted(name for name in named if not name.startswith("__"))
    return {Label("variable", name): named[name] for name in names}
