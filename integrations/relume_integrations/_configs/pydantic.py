"""pydantic's models. No validator runs in a restore: the values have been through them once."""

from typing import Any

from pydantic import BaseModel

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Branch, Fields, Leaf, Scope


class PydanticFramework:
    """Describes each `BaseModel` that has no `state_dict` of its own. It holds no state."""

    def describe(self, value: Any) -> Branch | None:
        return _describe(value) if _is_model_class(type(value)) else None

    def create_object(self, saved: Fields) -> Branch | None:
        kind: Any = saved.imported_class()
        # Without the note, these are the insides of one that another tool pickled.
        if not _is_model_class(kind) or "given" not in (saved.notes or {}):
            return None
        empty = object.__new__(kind)
        BaseModel.__setstate__(empty, {})
        return _describe(empty)

    def create(self, leaf: Leaf) -> Array:
        raise UnsupportedError("a pydantic model has no arrays of its own")

    def random_state(self) -> None:
        return None


class _Example(BaseModel):  # type: ignore[misc]
    """The kit's model."""

    seed: int


class PydanticKit:
    """What the conformance suite tests the models with."""

    def objects(self, seed: int) -> list[Any]:
        return [_Example(seed=seed)]

    def observe(self, model: Any) -> object:
        return model.model_dump()


def _is_model_class(kind: type) -> bool:
    is_recent = hasattr(BaseModel, "model_fields")  # Version 1 keeps its state in another way.
    return is_recent and issubclass(kind, BaseModel) and not hasattr(kind, "load_state_dict")


def _describe(model: Any) -> Branch:
    kind = type(model)
    takes_extras = kind.model_config.get("extra") == "allow"
    given = set(model.model_fields_set)

    def content(scope: Scope) -> Fields:
        nonlocal given
        state = BaseModel.__getstate__(model)
        fields = Fields(
            {name: held for name, held in vars(model).items() if name in kind.model_fields}
        )
        fields |= state["__pydantic_extra__"] or {}
        private = state["__pydantic_private__"] or {}
        fields |= private
        fields.optional, fields.notes = frozenset(private), {"given": sorted(given)}
        if scope.restoring:
            fields.optional |= lacking_fields(fields, scope)
            noted = (getattr(scope.saved, "notes", None) or {}).get("given")
            given = {str(name) for name in noted} if isinstance(noted, list) else given
        return fields

    def lacking_fields(own: Fields, scope: Scope) -> set[str]:
        if not isinstance(scope.saved, dict):
            raise ContractError(f"the target is a {kind.__name__}, and what was saved is not")
        lacking = kind.model_fields.keys() - scope.saved.keys()
        if unknown := sorted(lacking - own.keys()):
            raise ContractError(f"the checkpoint lacks its fields {unknown}; put a model there")
        if lacking:
            scope.warn(
                f"the checkpoint lacks the fields {sorted(lacking)}, which keep their values"
            )
        known = kind.model_fields.keys() | kind.__private_attributes__.keys()
        if not takes_extras and (gone := [name for name in scope.saved if name not in known]):
            scope.warn(f"{kind.__name__} has no fields {gone!a} now, so they are left out")
        return set(lacking)

    def rebuild(restored: dict[str, Any]) -> object:
        rest = dict(restored)
        fields = {name: rest.pop(name) for name in kind.model_fields}
        private = {name: rest.pop(name) for name in kind.__private_attributes__ if name in rest}
        result = object.__new__(kind) if kind.model_config.get("frozen") else model
        state = {
            "__dict__": fields,
            "__pydantic_extra__": rest if takes_extras else None,
            "__pydantic_fields_set__": given,
            "__pydantic_private__": private if kind.__private_attributes__ else None,
        }
        BaseModel.__setstate__(result, state)
        return result

    return Branch(content, rebuild, replaced=True)
