"""Optimizers, with their state bound to parameter IDs.

The saved tree is `class`, `param_groups` (the options of each group), and `group_of` and `state`,
both arranged by ID so that the stages of a pipeline unite. `position_of` is there if the order of
the parameters matters, or is not that of `group_of`.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from torch.optim import LBFGS, Optimizer

from relume.plugin import Array, Branch, Fields, Scope, Stage, nest
from relume_torch._formats.torch.optimizers import flatten
from relume_torch._framework.live_optimizer import LiveOptimizer, Trained, options_of
from relume_torch._framework.members import Member
from relume_torch._framework.optimizer_target import OptimizerTarget
from relume_torch._framework.values import constant


def describe_optimizer(optimizer: Optimizer) -> Branch:
    live = LiveOptimizer(optimizer)
    target = OptimizerTarget(live)

    def content(scope: Scope) -> Fields:
        live.read()
        return target.offer(scope) if scope.restoring else _list(live, scope)

    def rebuild(restored: Fields) -> Optimizer:
        target.apply()
        return optimizer

    return Branch(content, rebuild, Stage.OPTIMIZER)


def _list(live: LiveOptimizer, scope: Scope) -> Fields:
    trained = live.trained(scope)
    _expect_inner_optimizers(live, scope)
    state = {}
    for _, keys, member in trained:
        slots = live.slots.get(member.parameter)
        if slots and member.is_here:
            state[keys] = Fields((name, _slot(member, part)) for name, part in slots.items())
    fields = Fields({"class": live.name})
    fields["param_groups"] = [Fields(options_of(group)) for group in live.groups]
    fields["group_of"] = nest((entry.keys, entry.group) for entry in trained)
    fields["state"] = nest(state)
    if isinstance(live.optimizer, LBFGS) or _is_shuffled(trained, fields["group_of"]):
        fields["position_of"] = nest((entry.keys, n) for n, entry in enumerate(trained))
    if live.extra:
        fields["extra"] = Branch(constant(live.extra), dict, replaced=True)
    return fields


def _slot(member: Member, value: object) -> object:
    described = member.describe(value)
    if isinstance(described, Array):
        described.role = "slot"
    return described


def _expect_inner_optimizers(live: LiveOptimizer, scope: Scope) -> None:
    """A wrapper such as SAM may step another optimizer, and leave out that one's state."""
    if live.is_custom and live.slots:
        return
    for name, inner in vars(live.holder).items():
        if isinstance(inner, Optimizer) and inner.state and inner.state is not live.slots:
            scope.expect(
                inner,
                f"the state of its inner optimizer {name!a} is not in its state_dict, so it "
                "is not saved; put that optimizer in the state too",
            )


def _is_shuffled(trained: Sequence[Trained], group_of: object) -> bool:
    """Say whether arranging by ID has lost the order of the parameters within a group."""
    by_group = sorted(flatten(group_of), key=itemgetter(1))
    return [keys for keys, _ in by_group] != [entry.keys for entry in trained]
