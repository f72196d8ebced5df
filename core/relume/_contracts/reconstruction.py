"""The optimizer reconstruction callback.

The rule: an optimizer can be made only from a model that has its final shape, and the checkpoint
may be what decides that shape. So any part of a target may be a `Build`, and a restore goes in
this order:

1. All that is ready-made is checked. Its models and plain values are loaded.
2. Each `Build` is called once, in the order of the target. What it gives is checked, and its models
   and plain values are loaded, before the next is called. A `Build` that it holds comes next.
3. The later stages are loaded in turn: optimizers, other state, gradients, generators.

A `Build` is a part of a target only. A save refuses it, and a dry run does not call it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn, Protocol, TypeVar

from relume._data.errors import UnsupportedError

Place = TypeVar("Place")


@dataclass(frozen=True)
class Build:
    """Stands in a target for an object that can only be made once the checkpoint is open.

    An example is a model whose depth was saved. The restore calls `f(state, saved)`, and loads the
    checkpoint into what that returns. `state` is the target as restored so far. `saved` is a
    `Checkpoint` of this part alone, or None when `Run.resume` finds no checkpoint.
    """

    f: Callable[[Any, Any], object]
    """The function that makes the object."""


class Stage(IntEnum):
    """When an object is loaded. Models and plain values come first, and then each `Build`."""

    MODEL = 0
    """Models, which give their parameters the IDs that later stages ask for."""
    OPTIMIZER = 1
    """Optimizers."""
    STATE = 2
    """Schedulers, data loaders and other objects with a state."""
    GRADIENTS = 3
    """Pending gradients."""
    RANDOM = 4
    """Random generators. They are last, since the other stages may draw from them."""


class Restoration(Protocol[Place]):
    """The steps of a restore, which `reconstruct` puts in order. A `Place` holds one `Build`."""

    def first_builds(self) -> Sequence[Place]:
        """Give the Builds of the target as it was passed, in order."""

    def build(self, place: Place) -> Sequence[Place]:
        """Call a Build and match what it gives. Give the Builds in that, in order."""

    def judge(self, unbuilt: Sequence[Place]) -> bool:
        """Raise unless all that was matched fits. Say whether any rank has a Build left."""

    def load(self, stage: Stage) -> None:
        """Load all that has been judged and belongs to a stage."""

    def meet(self, step: str) -> None:
        """Wait for the other ranks, and raise if one of them has failed."""


def reconstruct(restoration: Restoration[Place]) -> None:
    unbuilt = deque(restoration.first_builds())
    while True:
        any_left = restoration.judge(unbuilt)
        restoration.load(Stage.MODEL)
        if not any_left:
            break
        # A Build may run collectives, so no rank enters one after another has failed.
        restoration.meet("loaded")
        # A rank that has no Build left still takes part in the others' rounds.
        if unbuilt:
            unbuilt.extendleft(reversed(restoration.build(unbuilt.popleft())))
    # A scheduler's constructor sets its optimizer's rate, so both load after every Build.
    for stage in Stage:
        if stage is not Stage.MODEL:
            restoration.load(stage)
    restoration.meet("restored")


def refuse_to_save(label: str) -> NoReturn:
    raise UnsupportedError(f"{label} is a Build; save the state that restore returned")
