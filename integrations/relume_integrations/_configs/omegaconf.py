"""OmegaConf's configs. One is stored as its items, with its interpolations and `???` as text."""

from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Branch, Fields, Leaf, Scope

_ITEMS = "items"
"""The only field of a `ListConfig`."""


class OmegaConfFramework:
    """Describes `DictConfig` and `ListConfig`. It holds no state."""

    def describe(self, value: object) -> Branch | None:
        return _describe(value) if isinstance(value, DictConfig | ListConfig) else None

    def create_object(self, saved: Fields) -> Branch | None:
        flags = (saved.notes or {}).get("flags")
        if not isinstance(flags, dict):
            return None  # These are the insides of one that another tool pickled.
        config = OmegaConf.create([] if saved.kind.endswith(":ListConfig") else {})
        OmegaConf.set_readonly(config, True if flags.get("readonly") else None)
        OmegaConf.set_struct(config, True if flags.get("struct") else None)
        return _describe(config)

    def create(self, leaf: Leaf) -> Array:
        raise UnsupportedError("a config has no arrays of its own")

    def random_state(self) -> None:
        return None


class OmegaConfKit:
    """What the conformance suite tests the configs with."""

    def objects(self, seed: int) -> list[Any]:
        return [OmegaConf.create({"seed": seed, "same": "${seed}"}), OmegaConf.create([seed])]

    def observe(self, config: Any) -> object:
        return OmegaConf.to_container(config, resolve=True)


def _describe(config: Any) -> Branch:
    is_list = isinstance(config, ListConfig)

    def items_in(tree: Any) -> Any:
        return tree.get(_ITEMS) if is_list and isinstance(tree, dict) else tree

    def content(scope: Scope) -> Fields:
        if scope.restoring:
            _require_fit(config, items_in(scope.saved))
        items = _items_of(config, scope)
        fields = Fields({_ITEMS: items} if is_list else items)
        flags = {"readonly": OmegaConf.is_readonly(config), "struct": OmegaConf.is_struct(config)}
        fields.notes = {"flags": flags}
        return fields

    def rebuild(restored: Any) -> object:
        _fill(config, items_in(restored))
        return config

    return Branch(content, rebuild, replaced=True)


def _items_of(config: Any, scope: Scope) -> Any:
    # A part of a larger config may refer to the rest, which is not saved with it.
    if not scope.restoring and config._get_parent() is not None:
        try:
            return OmegaConf.to_container(config, resolve=True)
        except OmegaConfBaseException as error:
            scope.warn(f"its interpolations are stored as text, since one fails: {error!a}")
    return OmegaConf.to_container(config, resolve=False)


def _require_fit(config: Any, saved: object) -> None:
    """Try the saved items on a copy, since a structured config refuses some."""
    if not isinstance(saved, list | tuple if isinstance(config, ListConfig) else dict):
        raise ContractError(f"the target is a {type(config).__name__}, and what was saved is not")
    try:
        _fill(deepcopy(config), _as_trial(saved))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ContractError(f"the config refuses what was saved: {reason!a}") from error


def _as_trial(saved: Any, *, is_root: bool = True) -> Any:
    """Put `???`, which fits anywhere, in place of what is yet to be made, such as an enum."""
    if isinstance(saved, Leaf) or (isinstance(saved, Fields) and not is_root):
        return "???"
    if isinstance(saved, dict):
        return {key: _as_trial(part, is_root=False) for key, part in saved.items()}
    if isinstance(saved, list | tuple):
        return [_as_trial(part, is_root=False) for part in saved]
    return saved


def _fill(config: Any, items: Any) -> None:
    """Give a config exactly these items. Its inner configs stay, with their types and flags."""
    with flag_override(config, ["readonly", "struct"], False):
        if isinstance(config, ListConfig):
            config.clear()
            config.extend(items)
            return
        own: Any = OmegaConf.to_container(config, resolve=False)
        for key in own.keys() - items.keys():
            del config[key]
        for key, item in items.items():
            if isinstance(item, dict | list) and isinstance(own.get(key), type(item)):
                _fill(config[key], item)
            else:
                config[key] = item
