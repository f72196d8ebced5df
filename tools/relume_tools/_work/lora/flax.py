"""Flax's style: `a` is (input axes, rank), `b` is (rank, output axes), and there is no scale."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import combinations

from relume import ContractError, Leaf
from relume_tools._state.names import slashed
from relume_tools._state.wording import array_type
from relume_tools._work.lora.update import Update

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


def flax_update(base: Leaf, a: Leaf, b: Leaf, orders: Orders, *, in_einsum: bool) -> Update:
    fitting = _fitting_orders(base, a, b)
    if not fitting:
        raise ContractError(
            f"{a.path} {list(a.shape)} and {b.path} {list(b.shape)} do not make {base.path} "
            f"{list(base.shape)}; they should be (input axes, rank) and (rank, output axes)"
        )
    permutation = _permutation(orders.choose(base, fitting, is_dense=not in_einsum))
    return Update(base, left=a, right=b, arrange=lambda product: product.transpose(permutation))
