"""torch's generators, global and private.

A device's generator follows the work, and not the device's number: a rank that trained on cuda:1
may resume on cuda:5.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from relume.plugin import Branch, Scope, Stage
from relume_torch._private.random import after_seeding

_DEVICES: dict[str, Any] = {"cuda": torch.cuda, "xpu": torch.xpu}
_USE = "{}_use"
"""The key of a process's `current` device, and of those that it has `used`."""


def describe_generator(generator: torch.Generator) -> Branch:
    return Branch(lambda scope: generator.get_state(), generator.set_state, Stage.RANDOM)


def describe_global() -> Branch:
    scopes: list[Scope] = []

    def content(scope: Scope) -> dict[str, object]:
        scopes.append(scope)
        states: dict[str, object] = {"cpu": torch.get_rng_state()}
        if isinstance(scope.saved, dict):
            _warn_of_missing_devices(scope)
            return states
        for name, backend in _DEVICES.items():
            if backend.is_initialized():
                states[name], states[_USE.format(name)] = backend.get_rng_state_all(), _use(backend)
        if torch.backends.mps.is_available():
            states["mps"] = torch.mps.get_rng_state()
        return states

    def rebuild(states: dict[str, Any]) -> None:
        torch.set_rng_state(states["cpu"].cpu())
        for name in states.keys() & _DEVICES.keys():
            if _DEVICES[name].device_count():
                use = states.get(_USE.format(name))
                _restore_devices(name, states[name], use, scopes[-1].warn)
        if "mps" in states and torch.backends.mps.is_available():
            torch.mps.set_rng_state(states["mps"].cpu())

    return Branch(content, rebuild, Stage.RANDOM, replaced=True)


def _warn_of_missing_devices(scope: Scope) -> None:
    saved, counts = scope.saved, {name: own.device_count() for name, own in _DEVICES.items()}
    for name, count in counts.items():
        if len(saved.get(_USE.format(name), {}).get("used") or saved.get(name, ())) > count:
            scope.warn(f"generators are left out: this process has {count} {name} devices")
    if "mps" in saved and not torch.backends.mps.is_available():
        scope.warn("a generator is left out: this process has no mps device")


def _use(backend: Any) -> dict[str, Any]:
    """List the devices that hold tensors. The current one comes first, if it is in use."""
    current, used = backend.current_device(), []
    # An allocator that a program has plugged in keeps no statistics.
    with suppress(RuntimeError):
        used = [index for index in range(backend.device_count()) if backend.memory_allocated(index)]
    # Device 0 is current also where a program has never chosen one.
    if current != 0 or current in used or not used:
        used = [current, *(index for index in used if index != current)]
    return {"current": current, "used": used}


def _drawn_from(states: list[torch.Tensor]) -> list[int]:
    """A generator's state is 8 bytes of seed, and then an offset that starts at zero."""
    return [index for index, state in enumerate(states) if state[8:].any()]


def _moves(then: dict[str, Any], now: dict[str, Any], drawn: list[int]) -> dict[int, int]:
    """Give, for each device that has taken over from another, that other."""
    before, after = then["used"], now["used"]
    if then["current"] in (None, now["current"]):
        before, after = [i for i in before if i not in after], [i for i in after if i not in before]
    elif set(before) == set(after):
        # A model on several devices has stayed where it was, whichever of them is current.
        return {after[0]: before[0]} if drawn == before[:1] else {}
    return dict(zip(after, before, strict=False))


def _restore_devices(
    name: str, states: list[torch.Tensor], use: dict[str, Any] | None, warn: Callable[[str], None]
) -> None:
    backend, drawn, moves = _DEVICES[name], _drawn_from(states), {}
    # The first release noted no use.
    use = use or {"current": None, "used": drawn}
    if backend.is_initialized():
        moves = _moves(use, _use(backend), drawn)
    elif any(use["used"]) or (len(states) > 1 and torch.distributed.is_initialized()):
        warn(
            f"{name} has not started, so each generator goes to the device of its old number; if "
            f"this process may use another now, call torch.{name}.set_device before the restore"
        )

    def set_states() -> None:
        for index, generator in enumerate(backend.default_generators):
            if (source := moves.get(index, index)) < len(states):
                generator.set_state(states[source].cpu())

    # When a device starts, torch runs its pending `manual_seed` last. That would undo a plain
    # `set_rng_state`, so this takes the seeding's place.
    after_seeding(backend, set_states)
