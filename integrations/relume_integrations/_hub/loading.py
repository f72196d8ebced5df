"""Finds the source of each weight of a model among the tensors of a Hub folder."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from relume import Leaf, Source, UnsupportedError
from relume.plugin import Branch, Layout, describe
from relume_integrations._hub import private
from relume_integrations._hub.constants import Constants
from relume_integrations._hub.tracing import Tracing, source_of, stand_in
from relume_integrations._hub.twins import tensors_of, twin_of
from relume_torch.wrappers import unwrap


def layout_of(model: nn.Module, saved: Mapping[str, Leaf]) -> Layout | None:
    if not isinstance(unwrap(model), PreTrainedModel):
        return None
    twin = twin_of(model)
    live, ties = tensors_of(twin), private.ties(twin)
    saved = {name: leaf for name, leaf in saved.items() if isinstance(name, str)}
    if has_live_layout(live, saved, ties):
        sources = {name: Source(saved[name].path) for name in live if name in saved}
        strays = {name: name for name in saved if name not in live}
    else:
        sources, strays = _converted(twin, live, saved)
    # A file has one name of each tie, and `to_empty` may have untied the model.
    for name, other in [*map(reversed, ties.items()), *ties.items()]:
        if name not in sources and other in sources:
            sources[name] = sources[other]
    absent = [
        name
        for name in live
        if name not in sources and name not in ties and private.may_be_absent(twin, name)
    ]
    branch = describe(model)
    assert isinstance(branch, Branch)
    return Layout(
        sources={name: source for name, source in sources.items() if _differs(source, saved, name)},
        needless=[saved[name].path for name, to in strays.items() if private.is_needless(twin, to)],
        branch=Constants(model, twin, absent).around(branch),
    )


def has_live_layout(
    live: private.Tensors, saved: Mapping[str, Leaf], ties: Mapping[str, str]
) -> bool:
    """Say whether the file is a plain `state_dict`, which must not be converted."""
    return all(
        saved[name].shape == tensor.shape if name in saved else name in ties
        for name, tensor in live.items()
    )


def _converted(
    twin: nn.Module, live: private.Tensors, saved: Mapping[str, Leaf]
) -> tuple[dict[str, Source], dict[str, str]]:
    stand_ins = {name: stand_in(leaf) for name, leaf in saved.items()}
    with Tracing():
        tensors, strays = private.as_loaded(twin, live, stand_ins)
    sources = {}
    for name, tensor in tensors.items():
        if (source := source_of(tensor)) is None:
            raise UnsupportedError(
                f"transformers computes {name} from the saved values, and a Source can only "
                "rearrange them; load this model with from_pretrained"
            )
        sources[name] = source
    return sources, strays


def _differs(source: Source, saved: Mapping[str, Leaf], name: str) -> bool:
    """Say whether a weight is read from anywhere but the leaf of its own name."""
    return name not in saved or repr(source) != repr(Source(saved[name].path))
