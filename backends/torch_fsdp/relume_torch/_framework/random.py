"""torch's generators, global and private."""

from typing import Any

import torch

from relume.plugin import Branch, Scope, Stage
from relume_torch._private.random import after_seeding

_DEVICES: dict[str, Any] = {"cuda": torch.cuda, "xpu": torch.xpu}


def describe_generator(generator: torch.Generator) -> Branch:
    return Branch(lambda scope: generator.get_state(), generator.set_state, Stage.RANDOM)


def describe_global() -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        states: dict[str, object] = {"cpu": torch.get_rng_state()}
        for name, backend in _DEVICES.items():
            if isinstance(scope.saved, dict):
                count = backend.device_count()
                if len(scope.saved.get(name, ())) > count:
                    scope.warn(f"generators are left out: this process has {count} {name} devices")
            elif backend.is_initialized():
                states[name] = backend.get_rng_state_all()
        return states

    def rebuild(states: dict[str, Any]) -> None:
        torch.set_rng_state(states["cpu"].cpu())
        for name in states.keys() & _DEVICES.keys():
            _set_device_states(_DEVICES[name], states[name])

    return Branch(content, rebuild, Stage.RANDOM, replaced=True)


def _set_device_states(backend: Any, states: list[torch.Tensor]) -> None:
    def set_states() -> None:
        for generator, state in zip(backend.default_generators, states, strict=False):
            generator.set_state(state.cpu())

    if backend.device_count():
        # When a device starts, torch runs its pending `manual_seed` last. That would undo a
        # plain `set_rng_state`, so this takes the seeding's place.
        after_seeding(backend, set_states)
