"""Flax's style: `a` is (input axes, rank), `b` is (rank, output axes). A scan stacks them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import combinations
from operator import methodcaller

from relume import ContractError, Leaf
from relume_tools._state.names import slashed
from relume_tools._state.wording import array_type
from relume_tools._work.lora.update import Update, misfit

Order = str | Mapping[str, str] | None
_MOST_AXES = 12


class Orders:
    """The caller's word on which axes of a weight are inputs (`i`) and which outputs (`o`).

    It also holds the patterns that have matched no weight yet. Each `choose` strikes some off.
    """

    def __init__(self, order: Order) -> None:
        self._default = order if isinstance(order, str) else None
        self._patterns = dict(order) if isinstance(order, Mapping) else {}
        self._unused = set(self._patterns)
        self._is_default_unused = self._default is not None

    def choose(self, base: Leaf, fitting: list[str], *, is_dense: bool) -> str:
        """Give a weight's order, from among those that fit its shape."""
        path = f"/{slashed(base.path)}/"
        named = [text for text in self._patterns if fnmatchcase(path, _glob(text))]
        self._unused -= set(named)
        if named:
            order = self._patterns[max(named, key=len)]
            if order not in fitting:
                raise ContractError(
                    f"the order {order!r} does not fit {base.path}; {' or '.join(fitting)} does"
                )
            return order
        if self._default in fitting:
            self._is_default_unused = False
            return self._default
        if is_dense and "io" in fitting:
            return "io"
        # Where an axis of length 1 goes makes no difference.
        if len({_without_unit_axes(order, base.shape) for order in fitting}) == 1:
            return fitting[0]
        raise ContractError(
            f"{base.path} is {array_type(base)}, and its input (i) and output (o) axes could be "
            f"{' or '.join(fitting)}; say which with order= or --order"
        )

    def check_all_used(self) -> None:
        if self._is_default_unused:
            raise ContractError(
                f"the order {self._default!r} fits no weight that Flax adapts; leave it out"
            )
        if self._unused:
            raise ContractError(f"{min(self._unused)!r} in the order matches no adapted weight")


def _without_unit_axes(order: str, shape: tuple[int, ...]) -> str:
    return "".join(kind for kind, length in zip(order, shape, strict=True) if length != 1)


def _glob(pattern: str) -> str:
    """Make a pattern match any run of whole names in a path: `attn.q` is `*/attn/q/*`."""
    names = slashed(pattern).removeprefix("**/").removesuffix("/**").strip("/")
    return f"*/{names}/*"


def _permutation(order: str) -> list[int]:
    """Give, for each axis of the weight, its place in the product (inputs, then outputs)."""
    places = {"i": iter(range(order.count("i"))), "o": iter(range(order.count("i"), len(order)))}
    return [next(places[kind]) for kind in order]


def _fitting_orders(base: Leaf, a: Leaf, b: Leaf) -> list[str]:
    """Give each order of axes in which the product of the factors has the weight's shape."""
    product = a.shape[:-1] + b.shape[1:]
    axes = range(len(base.shape))
    ranks_agree = bool(a.shape) and a.shape[-1:] == b.shape[:1]
    if not ranks_agree or len(product) != len(axes) or len(axes) > _MOST_AXES:
        return []
    fitting = []
    for inputs in combinations(axes, len(a.shape) - 1):
        order = "".join("i" if axis in inputs else "o" for axis in axes)
        if tuple(product[place] for place in _permutation(order)) == base.shape:
            fitting.append(order)
    return fitting


def _possible_stacks(base: Leaf, a: Leaf, b: Leaf) -> list[tuple[int, ...]]:
    """Give the axes that scans may have added to all three, the likeliest first."""
    count = len(a.shape) + len(b.shape) - 2 - len(base.shape)
    axes = zip(base.shape, a.shape, b.shape, strict=False)
    shared = [axis for axis, lengths in enumerate(axes) if len(set(lengths)) == 1]
    return list(combinations(shared, count)) if count >= 0 and len(shared) <= _MOST_AXES else []


def _one_layer(leaf: Leaf, stacked: tuple[int, ...]) -> Leaf:
    return replace(leaf, shape=tuple(n for axis, n in enumerate(leaf.shape) if axis not in stacked))


def flax_update(
    base: Leaf, a: Leaf, b: Leaf, orders: Orders, *, in_einsum: bool, scale: Callable[[int], float]
) -> Update:
    """`scale` gives the scale for a rank."""
    for stacked in _possible_stacks(base, a, b):
        weight, left, right = (_one_layer(leaf, stacked) for leaf in (base, a, b))
        if fitting := _fitting_orders(weight, left, right):
            axes = _permutation(orders.choose(weight, fitting, is_dense=not in_einsum))
            arrange = methodcaller("transpose", axes)
            return Update(base, a, b, arrange, scale=scale(right.shape[0]), stacked=stacked)
    raise misfit(base, a, b)
