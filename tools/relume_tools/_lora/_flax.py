"""Flax's style: `a` is (input axes, rank), `b` is (rank, output axes), and there is no scale."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import combinations

from relume import ContractError, Leaf
from relume_tools._lora._update import Update
from relume_tools._terminal import array_type

Order = str | Mapping[str, str] | None
_MOST_AXES = 12


class Orders:
    """The caller's word on which axes of a weight are inputs (`i`) and which outputs (`o`)."""

    def __init__(self, order: Order) -> None:
        self._default = order if isinstance(order, str) else None
        self._patterns = dict(order) if isinstance(order, Mapping) else {}
        self._unused = set(self._patterns)

    def choose(self, base: Leaf, fitting: list[str], *, is_dense: bool) -> str:
        path = f"/{base.path}/".replace(".", "/")
        named = [text for text in self._patterns if fnmatchcase(path, _glob(text))]
        self._unused -= set(named)
        if named:
            if (order := self._patterns[max(named, key=len)]) not in fitting:
                raise ContractError(
                    f"the order {order!r} does not fit {base.path}; {' or '.join(fitting)} does"
                )
            return order
        if self._default in fitting:
            return self._default
        if is_dense and "io" in fitting:
            return "io"
        # Where an axis of length 1 goes makes no difference.
        results = {tuple(x for x, n in zip(o, base.shape, strict=True) if n != 1) for o in fitting}
        if len(results) == 1:
            return fitting[0]
        raise ContractError(
            f"{base.path} is {array_type(base)}, and its input (i) and output (o) axes could be "
            f"{' or '.join(fitting)}; say which with order= or --order"
        )

    def check_all_used(self) -> None:
        if self._unused:
            raise ContractError(f"{min(self._unused)!r} in the order matches no adapted weight")


def _glob(pattern: str) -> str:
    return f"*/{pattern.replace('.', '/').removeprefix('**/').removesuffix('/**').strip('/')}/*"


def _permutation(order: str) -> list[int]:
    """Give, for each axis of the weight, its place in the product (inputs, then outputs)."""
    places = {"i": iter(range(order.count("i"))), "o": iter(range(order.count("i"), len(order)))}
    return [next(places[kind]) for kind in order]


def flax_update(base: Leaf, a: Leaf, b: Leaf, orders: Orders, *, in_einsum: bool) -> Update:
    product, axes = a.shape[:-1] + b.shape[1:], range(len(base.shape))
    fitting = []
    if a.shape and a.shape[-1:] == b.shape[:1] and len(product) == len(axes) <= _MOST_AXES:
        for inputs in combinations(axes, len(a.shape) - 1):
            order = "".join("i" if axis in inputs else "o" for axis in axes)
            if tuple(product[place] for place in _permutation(order)) == base.shape:
                fitting.append(order)
    if not fitting:
        raise ContractError(
            f"{a.path} {list(a.shape)} and {b.path} {list(b.shape)} do not make {base.path} "
            f"{list(base.shape)}; they should be (input axes, rank) and (rank, output axes)"
        )
    permutation = _permutation(orders.choose(base, fitting, is_dense=not in_einsum))
    return Update(base, a, b, lambda product: product.transpose(permutation))
