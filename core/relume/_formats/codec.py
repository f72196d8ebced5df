"""A saved tree as JSON, and back. docs/reference/format.md is the specification."""

import struct
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from math import isfinite, prod
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from relume._data.dtypes import dtype_named, name_of
from relume._data.leaf import Leaf, Role
from relume._data.literals import from_literal, has_literal, is_literal_kind, to_literal
from relume._data.packed import is_packed, require_sound
from relume._data.paths import Keys, join
from relume._data.record import Fields, Ranked, Resize, variant_name
from relume._data.values import IMMUTABLE, MAX_DEPTH, MAX_LEAVES

Json = Any

_LITERAL = "literal"
_MAX_LEVELS = 2 * MAX_DEPTH + 10
"""A save allows a per-rank value at each level, and a plain value has a few levels of its own."""
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, Counter)}


class LeafJson(msgspec.Struct, omit_defaults=True, gc=False):
    """A leaf in a manifest. Its place in the tree gives its path."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    role: Role = "value"
    trainable: bool | None = None
    framework: str = "numpy"
    variant: str = ""
    tied_to: str | None = None
    fingerprint: str | None = None
    shards: int = 1
    checksum: str | None = None
    notes: dict[str, Any] | None = None


@lru_cache(maxsize=1024)
def is_storable_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 32 and prod(filter(None, shape)) < 2**58


def _text(data: Any) -> str:
    return b64encode(data).decode()


def leaf_json(leaf: Leaf) -> LeafJson:
    return LeafJson(
        dtype=name_of(leaf.dtype) or "",
        shape=leaf.shape,
        role=leaf.role,
        trainable=leaf.trainable,
        framework=leaf.framework,
        variant=leaf.variant,
        tied_to=leaf.tied_to,
        fingerprint=leaf.fingerprint,
        shards=leaf.shards,
        checksum=leaf.checksum,
        notes=leaf.notes,
    )


def encode(node: Any, encode_leaf: Callable[[Leaf], Json] = leaf_json) -> Json:
    """Give a tree's JSON form."""
    kind = type(node)
    if kind in IMMUTABLE:
        return _encode_value(node)
    if kind is Leaf:
        return encode_leaf(node)
    if kind is Ranked:
        values = [[rank, encode(value, encode_leaf)] for rank, value in node.values.items()]
        return ["ranked", values, node.size, node.resize]
    if isinstance(node, dict):
        body = [[encode(key), encode(child, encode_leaf)] for key, child in node.items()]
    elif isinstance(node, list | tuple | deque):
        body = [encode(child, encode_leaf) for child in node]
    else:
        return _encode_value(node)
    return [kind.__name__, body, *container_extras(node)]


def container_extras(container: object) -> list[Json]:
    """Give what follows the items in a container's form."""
    if type(container) is Fields:
        optional = sorted(container.optional)
        if container.notes:
            return [container.kind, optional, container.notes]
        return [container.kind, optional] if optional else [container.kind]
    if isinstance(container, defaultdict):
        return [name for name, made in _FACTORIES.items() if made is container.default_factory]
    if isinstance(container, deque):
        return [container.maxlen]
    return []


def _encode_value(value: Any) -> Json:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is str:
        if value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value):
            return value
        return ["str", _text(value.encode(errors="surrogatepass"))]
    if kind is int:
        return value if abs(value) < 2**53 else ["int", hex(value)]
    if kind is float:
        return value if isfinite(value) else ["float", struct.pack(">d", value).hex()]
    if kind is complex:
        return ["complex", encode(value.real), encode(value.imag)]
    if kind is range:
        return ["range", *map(encode, (value.start, value.stop, value.step))]
    if kind in (bytes, bytearray):
        return [kind.__name__, _text(value)]
    if kind in (set, frozenset):
        return [kind.__name__, sorted(map(encode, value), key=msgspec.json.encode)]
    if has_literal(value):
        # It has the form of an object, which readers that know no literals can still open.
        name, literal = to_literal(value)
        return ["Fields", [[_LITERAL, encode(literal)]], name]
    if isinstance(value, PurePath):
        return ["Path" if isinstance(value, Path) else "PurePosixPath", encode(value.as_posix())]
    array = np.asarray(value)
    dtype = encode(name_of(array.dtype) or dtype_to_descr(array.dtype))
    return [
        "ndarray" if kind is np.ndarray else "scalar",
        dtype,
        array.shape,
        _text(array.tobytes()),
    ]


class Decoder:
    """Builds a tree from its JSON form, and raises a built-in error for a malformed one."""

    def __init__(self) -> None:
        self.leaves: dict[str, Leaf] = {}
        self._tied: list[tuple[Leaf, int | None]] = []
        self._depth = 0
        self._in_ranked = False
        self._rank: int | None = None
        """Whose leaves these are, under a per-rank value. The first rank's have plain names."""

    def decode(self, form: Json) -> Any:
        tree = self._node(form, (), "")
        for leaf, rank in self._tied:
            name = str(leaf.tied_to)
            owner = self.leaves.get(variant_name(name, rank)) or self.leaves[name]
            if owner.tied_to is not None or (owner.shape, owner.dtype) != (leaf.shape, leaf.dtype):
                raise ValueError(f"{leaf.path} cannot be tied to {owner.path}")
            leaf.tied_to, leaf.fingerprint = owner.name, owner.fingerprint
        return tree

    def _node(self, form: Json, keys: Keys, path: str) -> Any:
        if type(form) is dict:
            return self._leaf(msgspec.convert(form, LeafJson), keys, path)
        if type(form) is LeafJson:
            return self._leaf(form, keys, path)
        if type(form) is not list:
            return form
        self._depth += 1
        if self._depth > _MAX_LEVELS:
            raise ValueError(f"it is nested deeper than {MAX_DEPTH} levels")
        node = self._tagged(form, keys, path)
        self._depth -= 1
        return node

    def _tagged(self, form: Json, keys: Keys, path: str) -> Any:
        tag, body, *extra = form
        if tag in _MAPPINGS or tag in ("Fields", "defaultdict"):
            children = {}
            for key, child in body:
                key = key if type(key) is str else _hashable(self._node(key, keys, path))
                children[key] = self._node(child, (*keys, key), join(path, key))
            if tag == "Fields":
                fields = Fields(children)
                fields.kind = msgspec.convert(extra[0], str)
                if is_literal_kind(fields.kind) and list(fields) == [_LITERAL]:
                    return from_literal(fields.kind, fields[_LITERAL])
                if len(extra) > 1:
                    fields.optional = msgspec.convert(extra[1], frozenset[str])
                if len(extra) > 2:
                    fields.notes = msgspec.convert(extra[2], dict[str, Any])
                return fields
            if tag == "defaultdict":
                return defaultdict(_FACTORIES[extra[0]] if extra else None, children)
            return _MAPPINGS[tag](children)
        if tag in _COLLECTIONS or tag == "deque":
            items = [
                self._node(child, (*keys, i), join(path, i))
                if type(child) in (list, dict, LeafJson)
                else child
                for i, child in enumerate(body)
            ]
            if tag in ("set", "frozenset"):
                _hashable(tuple(items))
            return deque(items, *extra) if tag == "deque" else _COLLECTIONS[tag](items)
        if tag == "ranked":
            size, resize = msgspec.convert(extra, tuple[int, Resize])
            return self._ranked(dict(body), size, resize, keys, path)
        return _decode_value(tag, [self._node(body, keys, path), *extra])

    def _ranked(self, forms: Json, size: int, resize: Resize, keys: Keys, path: str) -> Ranked:
        first, outermost = min(msgspec.convert(list(forms), list[int])), not self._in_ranked
        self._in_ranked, values = True, {}
        for rank, form in forms.items():
            if outermost:
                self._rank = None if rank == first else rank
            values[rank] = self._node(form, keys, path)
        if outermost:
            self._in_ranked, self._rank = False, None
        return Ranked(values, size, resize)

    def _leaf(self, form: LeafJson, keys: Keys, path: str) -> Leaf:
        name = variant_name(path, self._rank)
        if name in self.leaves or len(self.leaves) >= MAX_LEAVES:
            raise ValueError(f"{path} is repeated, or is past the limit of {MAX_LEAVES:,} leaves")
        if not is_storable_shape(form.shape):
            raise ValueError(f"{path} has an impossible shape")
        if form.variant and is_packed(form.variant):
            require_sound(form.variant, form.shape, dtype_named(form.dtype))
        leaf = self.leaves[name] = Leaf(
            keys=keys,
            path=path,
            name=name,
            shape=form.shape,
            dtype=dtype_named(form.dtype),
            role=form.role,
            trainable=form.trainable,
            framework=form.framework,
            variant=form.variant,
            tied_to=form.tied_to,
            fingerprint=form.fingerprint,
            shards=form.shards,
            checksum=form.checksum,
            notes=form.notes,
        )
        if leaf.tied_to is not None:
            self._tied.append((leaf, self._rank))
        return leaf


def _hashable(key: Any) -> Any:
    if isinstance(key, Leaf | Ranked):
        raise ValueError("a key is not a plain value")
    if isinstance(key, tuple):
        for part in key:
            _hashable(part)
    return key


def _decode_value(tag: str, parts: list[Any]) -> Any:
    match tag, parts:
        case "str", [str(data)]:
            return b64decode(data).decode(errors="surrogatepass")
        case "int", [str(digits)]:
            return int(digits, 16)
        case "float", [str(bits)]:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case "complex", [real, imaginary]:
            return complex(real, Decoder().decode(imaginary))
        case "range", [start, stop, step]:
            return range(start, Decoder().decode(stop), Decoder().decode(step))
        case "bytes" | "bytearray", [str(data)]:
            return b64decode(data) if tag == "bytes" else bytearray(b64decode(data))
        case "Path" | "PurePosixPath", [str(text)]:
            return Path(text) if tag == "Path" else PurePosixPath(text)
        case "ndarray" | "scalar", [descr, list(shape), str(data)]:
            dtype = dtype_named(descr) if str(descr).isidentifier() else descr_to_dtype(descr)
            array = np.frombuffer(b64decode(data), dtype).reshape(shape).copy()
            if "U" in str(descr):
                array.tolist()  # NumPy finds a character beyond Unicode only when it is used.
            return array if tag == "ndarray" else array[()]
    raise ValueError(f"unknown or malformed value {tag!r}")
