"""The random generators of Python and NumPy, and the item that stands for all global ones."""

import random
from functools import partial
from typing import Any

import numpy as np

from relume._contracts.reconstruction import Stage
from relume._data.errors import ContractError
from relume._data.items import RNG
from relume._data.record import Fields
from relume._live.attributes import set_attributes
from relume._live.extras import with_extras
from relume._plugins import registry
from relume._plugins.roles import Branch, Scope


def describe_generator(value: Any) -> Branch | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _python_generator(value) if _is_twister(value.getstate()) else _own_generator(value)
    if isinstance(value, np.random.RandomState):
        return _numpy_generator(value, value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        seeds = bits.seed_seq
        spawning = {"seeds": seeds.state} if type(seeds) is np.random.SeedSequence else {}
        return _numpy_generator(value, bits.state | spawning, partial(_set_bits, bits))
    return None


def _is_twister(state: object) -> bool:
    match state:
        case (int(), tuple(), None | float()):
            return True
    return False


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    if seeds := state.pop("seeds", None):
        # This is the only way to replace the seeds from which `spawn` makes its children.
        bits.__setstate__((state, np.random.SeedSequence(**seeds)))
    bits.state = state


def _own_generator(generator: Any) -> Branch:
    """Describe a subclass with another algorithm, whose state may have any form."""

    def rebuild(state: object) -> object:
        generator.setstate(state)
        return generator

    return Branch(lambda scope: generator.getstate(), rebuild, Stage.RANDOM, replaced=True)


def _python_generator(generator: Any) -> Branch:
    def content(scope: Scope) -> Fields:
        version, words, gauss = generator.getstate()
        fields = Fields(version=version, words=np.array(words, np.uint32), gauss=gauss)
        if generator is random:
            return fields
        return with_extras(fields, generator, scope, ignored=["gauss_next"])

    def rebuild(state: Fields) -> object:
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))
        return set_attributes(generator, {name: state[name] for name in state.optional})

    return Branch(content, rebuild, Stage.RANDOM)


def _numpy_generator(generator: object, state: Any, set_state: Any) -> Branch:
    def content(scope: Scope) -> Fields:
        own = state["bit_generator"]
        saved = scope.saved.get("bit_generator", own) if isinstance(scope.saved, dict) else own
        if saved != own:
            raise ContractError(f"the generator was {saved!r} and is now {own!r}; use the same")
        if generator is None:
            return Fields(state)
        return with_extras(Fields(state), generator, scope)

    def rebuild(restored: Fields) -> object:
        set_state({name: restored[name] for name in state})
        return set_attributes(generator, {name: restored[name] for name in restored.optional})

    return Branch(content, rebuild, Stage.RANDOM)


def describe_global(item: RNG) -> Branch:
    def content(scope: Scope) -> Fields:
        numpy = _numpy_generator(None, np.random.get_state(legacy=False), np.random.set_state)
        generators = Fields(python=_python_generator(random), numpy=numpy)
        for spec in registry.frameworks():
            if (state := registry.implementation(spec).random_state()) is not None:
                generators[spec.name] = state
        if not isinstance(scope.saved, dict) or "python" not in scope.saved:
            return generators
        for name in scope.saved.keys() - generators.keys():
            scope.warn(f"the generators of {name!r} are left out, because it is not imported")
        # An empty dict takes whatever was saved, so nothing is left over as unexpected.
        return Fields({name: generators.get(name, {}) for name in scope.saved})

    return Branch(content, lambda _: item, Stage.RANDOM, per_rank="ask")
