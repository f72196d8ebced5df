"""The gradients that are pending in the middle of an accumulation window."""

from __future__ import annotations

from functools import partial

from relume.plugin import Branch, Fields, Scope, Stage, dig, nest
from relume_torch._companions import Companions, members_of
from relume_torch._items import Gradients


def describe_gradients(item: Gradients) -> Branch:
    def content(scope: Scope) -> Fields:
        saved = scope.saved.get("grad") if isinstance(scope.saved, dict) else None
        fields = Fields(microbatches=item.microbatches, weight=item.weight, scale=item.scale)
        parts = {}
        for name, parameter in item.model.named_parameters():
            for member in members_of(parameter):
                keys = scope.id_of(member.identity, saved) or (name,)
                if not scope.restoring:
                    if parameter.grad is not None:
                        parts[keys] = member.describe(parameter.grad)
                elif (found := dig(saved, keys)) is not None:
                    target = Companions().offer(member, "grad", found, None)
                    parts[keys] = Branch(lambda _, t=target: t, partial(setattr, parameter, "grad"))
        fields["grad"] = nest(parts)
        return fields

    def rebuild(restored: Fields) -> Gradients:
        for name in ("microbatches", "weight", "scale"):
            setattr(item, name, restored[name])
        return item

    return Branch(content, rebuild, Stage.GRADIENTS)
