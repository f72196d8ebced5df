"""Names the likely cause of a script's bad resume, from the variables that it held as it saved."""

from relume_tools._state.wording import listed
from relume_tools._work.rehearse.messages import Saved, Variable

_ADVICE = {
    "global": "no RNG(): the global random generator of {} differs; put relume.RNG() in the state",
    "generator": "the random generator {} did not come back; put it in the state",
    "loader": "no loader: the data position in {} did not come back; put a loader that knows its "
    "position in the state, such as torchdata's StatefulDataLoader",
    "scheduler": "no scheduler: {} did not come back; put it in the state",
    "optimizer": "no optimizer: {} did not come back; put it in the state",
    "scaler": "the loss scaler {} did not come back; put it in the state",
    "weights": "the weights in {} did not come back; put them in the state",
}
_GRADIENTS = (
    "pending gradients, if a save falls inside an accumulation window; put "
    "relume_torch.Gradients in the state"
)
_DATA = "the position in the data, or another value that a variable carries from step to step"


def differing_variables(unbroken: Saved, resumed: Saved, control: Saved | None) -> list[Variable]:
    """Give the variables that the resumed run has otherwise, and two unbroken runs alike."""
    found = []
    for name, ours in unbroken.variables.items():
        theirs = resumed.variables.get(name)
        is_steady = control is None or control.variables.get(name) == ours
        if is_steady and theirs is not None and theirs.digest != ours.digest:
            found.append(ours)
    return found


def needs_control(unbroken: Saved, resumed: Saved) -> bool:
    """Say whether, in spite of equal checkpoints, a variable differs that may well be state."""
    variables = differing_variables(unbroken, resumed, None)
    return bool(lost_beside(variables)) or any(one.is_array for one in variables)


def lost_beside(variables: list[Variable]) -> list[str]:
    """Name the state that is lost though the checkpoints agree, such as an average of weights."""
    return _advice(
        [
            variable
            for variable in variables
            if (variable.category in ("weights", "optimizer") and variable.is_array)
            or (variable.category in ("scheduler", "scaler") and not variable.is_internal)
        ]
    )


def causes(unbroken: Saved, variables: list[Variable]) -> list[str]:
    """Explain why checkpoints differ. What follows from other weights is only an effect."""
    saved = " ".join(unbroken.values)
    effects = {"gradient", "other", "scaler"}
    if "slot" in unbroken.roles or "param_groups" in saved:
        effects.add("optimizer")
    if "parameter" in unbroken.roles or any(one.category != "weights" for one in variables):
        effects.add("weights")
    found = _advice([variable for variable in variables if variable.category not in effects])
    held = unbroken.variables.values()
    explained = {variable.category for variable in variables} - effects - {"global"}
    if explained:
        return found
    # The iterator of a `for` loop is in no variable, so its loader is only a suspect.
    if loaders := sorted({one.holder for one in held if one.category == "loader"}):
        return [*found, _ADVICE["loader"].format(listed(loaders))]
    if found:
        return found
    others = _others(variables)
    guesses = [f"{_DATA}; these differ: {others}" if others else _DATA]
    if "gradient" not in unbroken.roles and any(one.category == "gradient" for one in held):
        guesses.insert(0, _GRADIENTS)
    return [*_advice([one for one in variables if one.category == "scaler"]), *guesses]


def other_arrays(variables: list[Variable]) -> list[str]:
    """Give a note on the arrays that differ, which may be a log as well as lost state."""
    names = _others([variable for variable in variables if variable.is_array])
    return (
        [f"these hold other values after the restart, and no save has them: {names}"]
        if names
        else []
    )


def _others(variables: list[Variable]) -> str:
    return listed(sorted({one.holder for one in variables if one.category == "other"}))


def _advice(variables: list[Variable]) -> list[str]:
    holders: dict[str, set[str]] = {}
    for variable in variables:
        holders.setdefault(variable.category, set()).add(variable.holder)
    return [
        advice.format(listed(sorted(holders[category])))
        for category, advice in _ADVICE.items()
        if category in holders
    ]
