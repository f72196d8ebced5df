"""Reads a pickle as data. It imports nothing, and calls nothing, that the pickle names."""

from __future__ import annotations

import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from relume import InexactWarning, UnsupportedError
from relume.foreign import _internals, _ndarrays
from relume.foreign._opcodes import OLD_TEXT, PERSISTENT, Call, parse
from relume.foreign._span import Span, parsing
from relume.plugin import Array, Fields

Rule = Callable[[Call, "Unpickler"], Any]

_MAX_DEPTH = 100
_MAX_KEY_BITS = 14_284
"""A key is spelt in a path, and Python spells no number of over 4,300 digits."""
_SPARE_VALUES = 1_000_000
"""How many more values a pickle may stand for than it spells out, by referring to them again."""


class _Unfinished(NamedTuple):
    """Stands for a value while its parts are read."""

    open_objects: int


class _Made(NamedTuple):
    """A node's value, and how much a further reference to it adds to the tree."""

    value: Any
    weight: int
    height: int
    node: object
    """Held so that no other node can take its ID."""


class Unpickler:
    """Reads the first pickle in a span. An object of an unknown class becomes its `Fields`.

    `rules` maps a `module:name` to a function of the `Call` and this unpickler, which gives the
    value, or `NotImplemented` to have the call read as one that has no rule. It calls `read` for
    the parts that it needs. `persistent` resolves persistent IDs.

    Attributes:
        size: How many bytes of the span the pickle takes.
        where: What messages call the file.
    """

    def __init__(
        self,
        span: Span,
        rules: Mapping[str, Rule] | None = None,
        persistent: Callable[[Any], object] | None = None,
    ) -> None:
        self.where = span.where
        self._met_unknown = False
        self._rules, self._persistent = {**_RULES, **(rules or {})}, persistent
        self._made: dict[int, _Made] = {}
        self._array_keys: dict[object, str] = {}
        self._depth = self._deepest = self._weight = 0
        self._open_objects = 0
        """How many objects that are read as their fields lead to the present node."""
        with parsing(self.where):
            self._root, self.size, opcodes = parse(span)
        self._max_weight = _SPARE_VALUES + 10 * opcodes + self.size // 16

    def load(self, trusted: Callable[[], object] | None = None) -> Any:
        """Give the value. `trusted` unpickles for real, and is used if that would give more."""
        try:
            with parsing(self.where):
                value = self.read(self._root)
        except UnsupportedError:
            if trusted:
                with suppress(Exception):
                    return trusted()
            raise
        if trusted and self._met_unknown:
            try:
                return trusted()
            except Exception as error:
                warnings.warn(
                    f"the objects in {self.where} could not be made ({error!a}), so they are read "
                    "as their fields",
                    InexactWarning,
                    stacklevel=2,
                )
        return value

    def read(self, node: Any) -> Any:
        """Give the value of a part of a call."""
        kind = type(node)
        if kind is not Call and kind is not tuple and kind is not Span:
            self._weigh(1 + len(node) // 64 if kind is str or kind is bytes else 1, 0)
            return node
        if made := self._made.get(id(node)):
            if type(made.value) is _Unfinished:
                return self._back_reference(made.value)
            self._weigh(made.weight, made.height)
            return made.value
        self._made[id(node)] = _Made(_Unfinished(self._open_objects), 0, 0, node)
        weight, deepest, self._deepest = self._weight, self._deepest, 0
        self._depth += 1
        self._weigh(1, 0)
        value = self._make(node)
        self._depth -= 1
        self._made[id(node)] = _Made(
            value, self._weight - weight, self._deepest - self._depth, node
        )
        self._deepest = max(deepest, self._deepest)
        return value

    def _back_reference(self, holder: _Unfinished) -> None:
        """Read an object's link to what holds it as None. Refuse a cycle of bare containers."""
        if self._open_objects == holder.open_objects:
            raise UnsupportedError(f"{self.where} holds a container that holds itself (a cycle)")
        self._weigh(1, 0)

    def _weigh(self, weight: int, height: int) -> None:
        """Count a value as if nothing in it were shared, since that is how a tree is walked."""
        self._weight += weight
        self._deepest = max(self._deepest, self._depth + height)
        if self._deepest > _MAX_DEPTH + 10:  # The parts of an array are calls too.
            raise UnsupportedError(f"{self.where} is nested over {_MAX_DEPTH} levels deep")
        if self._weight > self._max_weight:
            raise UnsupportedError(
                f"{self.where} stands for over {self._max_weight:,} values, by repeats or ranges"
            )

    def _make(self, node: Any) -> Any:
        if type(node) is tuple:
            return tuple([self.read(part) for part in node])
        if type(node) is Span:
            return self.read(node.read())
        if node.args is None:
            self._met_unknown |= not node.name.startswith(("builtins:", "ml_dtypes:", "torch:"))
            return self.read(node.name.replace(":", "."))
        if node.name == PERSISTENT and self._persistent:
            return self._persistent(self.read(node.args[0]))
        rule = self._rules.get(node.name)
        if rule and (value := rule(node, self)) is not NotImplemented:
            return value
        self._met_unknown = True
        return _internals.plain(self.fields(node), self._key_of)

    def key(self, node: Any) -> Any:
        """Give a value that can be hashed. An object becomes its class and fields, in a tuple."""
        key = self.read(node)
        if type(key) is int and key.bit_length() > _MAX_KEY_BITS:
            raise UnsupportedError(
                f"{self.where} has a number as a key that is over the limit of "
                f"{_MAX_KEY_BITS:,} bits"
            )
        return self._hashable(key)

    def _hashable(self, key: Any) -> Any:
        if isinstance(key, Array):
            return self._key_of(key)
        if type(key) is Fields:
            return key.kind, *map(self._hashable, key.values())
        if isinstance(key, dict):
            return tuple(map(self._hashable, key.items()))
        if isinstance(key, set):
            return frozenset(key)
        return tuple(map(self._hashable, key)) if isinstance(key, tuple | list | deque) else key

    def _key_of(self, array: Array) -> str:
        """Give the text that stands for an array where it is a key, or is in a set."""
        return self._array_keys.setdefault(array, f"array {len(self._array_keys)}")

    def entries(self, call: Call) -> dict[Any, Any]:
        """Give the items that a pickle sets on the result of a call."""
        entries = {}
        for key, value in zip(call.pairs[::2], call.pairs[1::2], strict=True):
            before = self._weight
            key = self.key(key)
            middle = self._weight
            entries[key] = self.read(value)
            # A long key is spelt again in the path of everything under it.
            self._weigh((self._weight - middle) * ((middle - before) // 8), 0)
        return entries

    def fields(self, call: Call) -> Any:
        """Give an object as its attributes and items, or as its arguments if it has neither."""
        self._open_objects += 1
        args, state = self.read(call.args), self.read(call.state)
        items, entries = [self.read(item) for item in call.items], self.entries(call)
        self._open_objects -= 1
        if call.is_new and args and not (state or items or entries):
            return args  # A named tuple. Its pickle does not hold the names.
        if items and not (args or state or entries):
            return items
        fields = Fields()
        fields.kind = call.name
        match args:
            case (dict(content),):
                fields.update(content)
            case (value,):
                fields["value"] = value
            case (_, *_):
                fields["args"] = args
        match state:
            case dict():
                fields.update(state)
            case tuple((dict() | None as attributes, dict(slots))):
                fields.update(attributes or {}, **slots)
            case _ if state is not None:
                fields["state"] = state
        fields.update(entries, **({"items": items} if items else {}))
        return fields


def _mapping(kind: Callable[[Any], object]) -> Rule:
    def rule(call: Call, unpickler: Unpickler) -> object:
        # The state is left out: torch keeps the versions of its modules there.
        return kind(dict(*unpickler.read(call.args)) | unpickler.entries(call))

    return rule


def _defaultdict(call: Call, unpickler: Unpickler) -> object:
    factories = {f"builtins.{kind.__name__}": kind for kind in (int, float, str, list, dict, set)}
    factory = unpickler.read(call.args[0]) if call.args else None
    return defaultdict(factories.get(str(factory)), unpickler.entries(call))


def _items(call: Call, unpickler: Unpickler) -> list[Any]:
    first = unpickler.read(call.args[0]) if call.args else ()
    if type(first) not in (list, tuple):
        raise ValueError("the items of a container are not a list")
    return [*first, *map(unpickler.read, call.items)]


def _set(kind: Callable[[Any], object]) -> Rule:
    return lambda call, unpickler: kind(map(unpickler._hashable, _items(call, unpickler)))


def _bytes(call: Call, unpickler: Unpickler) -> bytes:
    match unpickler.read(call.args):
        case ():
            return b""
        case (bytes(data),):
            return data
        case (str(text), "latin1" | "latin-1"):
            return text.encode("latin-1")
    raise ValueError("a string of bytes is malformed")


def _old_text(call: Call, unpickler: Unpickler) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    data = _bytes(call, unpickler)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _range(call: Call, unpickler: Unpickler) -> range:
    # Any rule may be handed one in place of a tuple, and spell it out.
    numbers = range(*unpickler.read(call.args))
    # `len` overflows for a long one.
    unpickler._weigh(max(0, (numbers.stop - numbers.start) // numbers.step), 0)
    return numbers


def _made_by(kind: Callable[..., object]) -> Rule:
    return lambda call, unpickler: kind(*unpickler.read(call.args))


_RULES: dict[str, Rule] = {
    "builtins:dict": _mapping(dict),
    "collections:OrderedDict": _mapping(OrderedDict),
    "collections:Counter": _mapping(Counter),
    "collections:defaultdict": _defaultdict,
    "builtins:list": _items,
    "collections:deque": lambda call, unpickler: deque(
        _items(call, unpickler), *unpickler.read(call.args[1:])
    ),
    "builtins:set": _set(set),
    "builtins:frozenset": _set(frozenset),
    "builtins:bytes": _bytes,
    "_codecs:encode": _bytes,
    "builtins:bytearray": lambda call, unpickler: bytearray(_bytes(call, unpickler)),
    OLD_TEXT: _old_text,
    "builtins:complex": _made_by(complex),
    "builtins:range": _range,
    "builtins:xrange": _range,
    **{
        f"{module}:{name}": _made_by(kind)
        for module in ("pathlib", "pathlib._local")
        for name, kind in {
            "PosixPath": Path,
            "WindowsPath": Path,
            "PurePosixPath": PurePosixPath,
        }.items()
    },
    "argparse:Namespace": lambda call, unpickler: unpickler.fields(call),
    "types:SimpleNamespace": lambda call, unpickler: unpickler.fields(call),
    **_ndarrays.RULES,
}
