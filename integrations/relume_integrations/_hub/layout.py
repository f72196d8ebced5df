"""Restores a Hub folder into a model of transformers, as `from_pretrained` would load it."""

import sys
from collections.abc import Mapping
from typing import Any

from relume import Leaf
from relume.plugin import Layout


class HubLayout:
    """The role that a `LayoutSpec` declares. It imports nothing that the program has not."""

    def layout(self, model: Any, saved: Mapping[Any, Any]) -> Layout | None:
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None or not isinstance(model, sys.modules["torch"].nn.Module):
            return None
        from relume_integrations._hub.loading import layout_of

        return layout_of(model, {name: leaf for name, leaf in saved.items() if type(leaf) is Leaf})
