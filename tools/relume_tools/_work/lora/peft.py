"""PEFT's style: `lora_A` is (rank, inputs), `lora_B` is (outputs, rank), and alpha scales them."""

from dataclasses import dataclass
from typing import Any

from relume import ContractError, Leaf
from relume_tools._work.lora.pairs import Pair
from relume_tools._work.lora.peft_config import Settings
from relume_tools._work.lora.update import Update
from relume_tools._work.lora.wrappers import inside_model


@dataclass(frozen=True)
class Layer:
    """One adapted layer: its pair, and the leaves of its weight and of its two factors."""

    pair: Pair
    base: Leaf
    a: Leaf
    b: Leaf

    def layouts(self) -> set[bool]:
        """Give the values of `fan_in_fan_out` that the shapes allow."""
        a, b = self.a.shape, self.b.shape
        found = set()
        ranks_agree = len(a) == len(b) >= 2 and a[0] == b[1] > 0
        # In a convolution `a` has the kernel's axes, and `b` has length 1 on each of them.
        if ranks_agree and all(length == 1 for length in b[2:]):
            if self.pair.style == "linear" and self.base.shape == (b[0], *a[1:]):
                found.add(False)
            if len(a) == 2 and self.base.shape == (a[1], b[0]):
                found.add(True)
        if not found:
            raise ContractError(
                f"{self.a.path} {list(a)} and {self.b.path} {list(b)} do not make "
                f"{self.base.path} {list(self.base.shape)}; is this the base they were trained on?"
            )
        return found

    def update(self, settings: Settings, *, fan_in_fan_out: bool) -> Update:
        def arrange(product: Any) -> Any:
            return product.T if fan_in_fan_out else product.reshape(self.base.shape)

        name = ".".join(inside_model(self.pair.module))
        scale = settings.scale(name, self.a.path, self.a.shape[0])
        return Update(
            self.base, left=self.b, right=self.a, arrange=arrange, scale=scale, rank_axis=1
        )


def _square_layout(layers: list[Layer], flag: bool | None, square: Layer) -> bool:
    """Give `fan_in_fan_out` for square weights, from the config's `flag` if it can be believed.

    PEFT sets the flag anew for each layer that it wraps, so a config tells only of the last. It is
    believed if the shapes of the other layers agree with it. If `lm_head` is adapted, that is the
    last, and the other layers alone decide.
    """
    linear = [layer for layer in layers if layer.pair.style == "linear" and len(layer.a.shape) == 2]
    body = [layer for layer in linear if layer.pair.module[-1:] != ("lm_head",)]
    seen = {layout for layer in body if len(layer.layouts()) == 1 for layout in layer.layouts()}
    if len(body) < len(linear):
        flag = next(iter(seen), None)
    if flag is None or not seen <= {flag}:
        raise ContractError(
            f"{square.base.path} is square, and nothing says which way round it is stored; give "
            "fan_in_fan_out (true for GPT-2's Conv1D, false for nn.Linear) as an option"
        )
    return flag


def peft_updates(
    layers: list[Layer], settings: Settings, fan_in_fan_out: bool | None
) -> list[Update]:
    updates = []
    for layer in layers:
        layouts = layer.layouts()
        if len(layouts) == 1:
            (layout,) = layouts
        else:
            if fan_in_fan_out is None:
                fan_in_fan_out = _square_layout(layers, settings.fan_in_fan_out, layer)
            layout = fan_in_fan_out
        updates.append(layer.update(settings, fan_in_fan_out=layout))
    return updates
