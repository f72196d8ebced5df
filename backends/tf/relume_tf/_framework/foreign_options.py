"""What another tool's file records of an optimizer's class, options and learning rate."""

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from relume import ContractError
from relume.plugin import Keys, dig
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_a, is_from, kind_of
from relume_tf._framework.options import options_in, options_of, schedule_for, set_options

_INNER, _SEVERAL = "inner_optimizer", "inner_optimizers"


class Change(NamedTuple):
    """What a saved config makes of one optimizer, which is at `holder` in the outermost."""

    holder: Keys
    options: dict[str, Any]
    """Only those that differ."""
    schedule: Any
    """The schedule to put in place of its learning rate, or None."""
    rate: float | None
    """The rate itself, where the file has no array for it."""

    def optimizer_in(self, outermost: Any) -> Any:
        optimizer = outermost
        for key in self.holder:
            if key == _INNER:
                optimizer = optimizer.inner_optimizer
            elif key != _SEVERAL:
                optimizer = optimizer.optimizers[key]
        return optimizer

    def apply(self, outermost: Any) -> None:
        optimizer = self.optimizer_in(outermost)
        set_options(optimizer, self.options)
        if self.schedule is not None:
            optimizer.learning_rate = self.schedule
        elif self.rate is not None:
            optimizer.learning_rate = self.rate


def changes_for(optimizer: Any, serialized: Any, holder: Keys = ()) -> Iterator[Change]:
    """Check a serialised optimizer against a live one, and say what is to change."""
    inner, of_inner = getattr(optimizer, _INNER, None), dig(serialized, ("config", _INNER))
    # `compile` wraps an optimizer for float16, and records only the one that it was given.
    if inner is None or of_inner is not None:
        yield _change(optimizer, holder, serialized)
    if inner is not None:
        yield from changes_for(inner, of_inner or serialized, (*holder, _INNER))
    elif is_a(optimizer, "MultiOptimizer") and (mapped := _mapped_optimizers(serialized)):
        if len(mapped) != len(optimizer.optimizers):
            raise ContractError(
                f"it wrapped {len(mapped)} optimizers when saved, and now wraps "
                f"{len(optimizer.optimizers)}; make it as it was saved"
            )
        for index, pair in enumerate(zip(optimizer.optimizers, mapped, strict=True)):
            yield from changes_for(*pair, (*holder, _SEVERAL, index))


def _mapped_optimizers(serialized: Any) -> list[Any]:
    """Give those of a `MultiOptimizer`'s map, in its order. Of a function nothing is recorded."""
    config = dig(serialized, ("config", "optimizer_map", "config"))
    if not isinstance(by_pattern := dig(config, ("optimizer_map",)), dict):
        return []
    listed = filter(None, [*by_pattern.values(), dig(config, ("default_optimizer",))])
    # Keras gives an ID to an object that it serialises twice.
    return [*{dig(each, ("shared_object_id",), id(each)): each for each in listed}.values()]


def _change(optimizer: Any, holder: Keys, serialized: Any) -> Change:
    saved_class, config = _class_and_config(serialized)
    if saved_class != (own := type(optimizer).__name__):
        raise ContractError(f"it was saved from a {saved_class!a}, and is now a {own!r}")
    present = options_of(optimizer)
    options = {
        n: value for n, value in options_in(config, optimizer).items() if value != present[n]
    }
    rate = config.get("learning_rate")
    if isinstance(rate, dict):
        return Change(holder, options, _schedule(optimizer, rate), None)
    if not isinstance(rate, int | float):
        return Change(holder, options, None, None)
    schedule_for(optimizer, None)  # It refuses a schedule in place of a number.
    return Change(holder, options, None, float(rate) if is_from(optimizer, "tf_keras") else None)


def _schedule(optimizer: Any, serialized: Any) -> Any:
    name, config = _class_and_config(serialized)
    own = _private.learning_rate(optimizer)
    if kind_of(own) is not Kind.VARIABLE and type(own).__name__ == name:
        config = options_of(own) | options_in(config, own)
    return schedule_for(optimizer, {"class": name, "options": config})


def _class_and_config(serialized: Any) -> tuple[str, dict[str, Any]]:
    config = dig(serialized, ("config",))
    # tf_keras puts the package before a registered class's name, as in "Custom>Mine".
    name = str(dig(serialized, ("class_name",))).rpartition(">")[2]
    return name, config if isinstance(config, dict) else {}


def check_name(optimizer: Any, saved_name: str) -> None:
    """Where a file records no class, the name that Keras gives each of its own tells them apart."""
    library = sys.modules["keras" if is_from(optimizer, "keras") else "tf_keras"]
    classes = {_bare(name): name for name in dir(library.optimizers) if name[0].isupper()}
    own = {_bare(optimizer.name), _bare(type(optimizer).__name__), "optimizer"}
    if _bare(saved_name) in classes.keys() - own:
        raise ContractError(
            f"to judge by its name it was saved from a {classes[_bare(saved_name)]!r}, and is now "
            f"a {type(optimizer).__name__!r}; use the same class, or leave it out of the target"
        )


def _bare(name: str) -> str:
    """Spell "LossScaleOptimizer" and "loss_scale_optimizer_1" alike."""
    return re.sub(r"_\d+$|_", "", name).lower()
