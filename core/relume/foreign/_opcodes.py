"""Parses a pickle into a description of the calls that it asks for, and makes none of them.

The standard unpickler allocates whatever a stream claims, hashes keys of any depth, and must
read every array. Here a long string of bytes stays in the file, as a `Span`.
"""

import codecs
import copyreg
import pickletools
from dataclasses import dataclass, field
from typing import Any

from relume import UnsupportedError
from relume.foreign._span import Span

_LONG = 512
_OPCODES = {op.code.encode("latin-1"): (op.name, op.arg) for op in pickletools.opcodes}
_LENGTH_BYTES = {
    **dict.fromkeys(("SHORT_BINBYTES", "SHORT_BINSTRING", "SHORT_BINUNICODE"), 1),
    **dict.fromkeys(("BINBYTES", "BINSTRING", "BINUNICODE", "LONG4"), 4),
    **dict.fromkeys(("BINBYTES8", "BINUNICODE8", "BYTEARRAY8"), 8),
}
_NUMBERS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

PERSISTENT = ":persistent_id"
OLD_TEXT = ":python2_str"
EXTENSION = "copyreg:extension_"
"""With its code, the name of something that only the writer's registry of extensions names."""


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A step that a pickle asks for. Its parts are plain values, tuples, spans and other calls."""

    name: str
    """The module and name of what is called.

    It is spelt `module:name`.
    """
    args: Any = None
    """The arguments, or None if the name is only mentioned."""
    state: Any = None
    """What the pickle sets as the result's state, or None."""
    items: list[Any] = field(default_factory=list)
    """What the pickle appends to the result."""
    pairs: list[Any] = field(default_factory=list)
    """The keys and values that the pickle sets on the result, in turn."""
    is_new: bool = False
    """True if the name is known to be that of a class."""


def parse(span: Span) -> tuple[Any, int, int]:
    """Give the first pickle in a span, the number of its bytes, and that of its opcodes."""
    stream, count = span.stream(), 0
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[int, Any] = {}
    while (code := stream.read(1)) != b".":
        if code not in _OPCODES:
            raise ValueError(f"byte {stream.tell()} is no opcode" if code else "it is cut short")
        count += 1
        op, argument = _OPCODES[code]
        if op in _LENGTH_BYTES:
            stack.append(_sized(op, span, stream))
            continue
        if op == "STRING":
            data = codecs.escape_decode(stream.readline().rstrip(b"\r\n")[1:-1])[0]
            stack.append(Call(OLD_TEXT, (data,)))
            continue
        arg: Any
        if op in ("GLOBAL", "INST"):
            # pickletools takes these names for ASCII.
            arg = [stream.readline().removesuffix(b"\n").decode() for _ in range(2)]
        else:
            arg = argument and argument.reader(stream)
        match op:
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[arg] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[arg])
            case _ if op in _NUMBERS or op == "UNICODE":
                stack.append(arg)
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            case "NEXT_BUFFER" if span.part(0, 2).read() == b"\x80\x05":
                raise UnsupportedError(
                    f"{span.where} keeps its arrays out of band; load it with its buffers"
                )
            case "MARK":
                below.append(stack)
                stack = []
            case "POP" if stack:
                _discard(stack)
            case "POP" | "POP_MARK":
                stack = below.pop()
            case _ if op in _AFTER_MARK:
                marked, stack = stack, below.pop()
                _take_marked(op, arg, marked, stack)
            case _:
                _step(op, arg, stack)
    if len(stack) != 1 or below:
        raise ValueError("it stops in the middle of a value")
    return stack[0], stream.tell(), count


_AFTER_MARK = {"TUPLE", "LIST", "DICT", "FROZENSET", "APPENDS", "ADDITEMS", "SETITEMS"}
_AFTER_MARK |= {"INST", "OBJ"}


def _sized(op: str, span: Span, stream: Any) -> Any:
    size = int.from_bytes(stream.read(_LENGTH_BYTES[op]), "little")
    if size < _LONG:
        data = stream.read(size)
    else:
        data = span.part(stream.tell(), size)
        stream.seek(size, 1)
    if "BYTE" in op:
        return Call("builtins:bytearray", (data,)) if op == "BYTEARRAY8" else data
    if "STRING" in op:
        return Call(OLD_TEXT, (data,))
    data = data if size < _LONG else data.read()
    if op == "LONG4":
        return int.from_bytes(data, "little", signed=True)
    return data.decode(errors="surrogatepass")


def _take_marked(op: str, arg: Any, marked: list[Any], stack: list[Any]) -> None:
    match op:
        case "TUPLE":
            stack.append(tuple(marked))
        case "LIST" | "FROZENSET":
            stack.append(Call(f"builtins:{op.lower()}", (), items=marked))
        case "DICT":
            stack.append(Call("builtins:dict", (), pairs=marked))
        case "APPENDS" | "ADDITEMS":
            stack[-1].items += marked
        case "SETITEMS":
            stack[-1].pairs += marked
        case "INST":
            stack.append(_call(_named(*arg), tuple(marked), is_new=True))
        case "OBJ":
            stack.append(_call(marked[0], tuple(marked[1:]), is_new=True))


def _step(op: str, arg: Any, stack: list[Any]) -> None:
    match op:
        case "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(_pop(stack, int(op[-1]))))
        case "REDUCE" | "NEWOBJ":
            stack.append(_call(*_pop(stack, 2), is_new=op == "NEWOBJ"))
        case "NEWOBJ_EX":
            kind, args, keywords = _pop(stack, 3)
            stack.append(_call(kind, args, is_new=True))
            stack[-1].pairs += keywords.pairs
        case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
            stack.append(Call(f"builtins:{op[6:].lower()}", ()))
        case "BUILD":
            stack[-1].state = stack.pop()
        case "APPEND":
            stack[-2].items.append(stack.pop())
        case "SETITEM":
            stack[-3].pairs += _pop(stack, 2)
        case "GLOBAL":
            stack.append(_named(*arg))
        case "EXT1" | "EXT2" | "EXT4" if arg > 0:
            stack.append(_extension(arg))
        case "STACK_GLOBAL":
            stack.append(_named(*_pop(stack, 2)))
        case "BINPERSID" | "PERSID":
            stack.append(Call(PERSISTENT, (stack.pop() if arg is None else arg,)))
        case "DUP":
            stack.append(stack[-1])
        case "PROTO" if arg <= 5:
            pass
        case "FRAME" | "READONLY_BUFFER":
            pass
        case _:
            raise ValueError(f"its {op} opcode needs something that is not in the file")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _discard(stack: list[Any]) -> None:
    """Pop a value. A call `setter(object, state)` is made only to set the state of its object."""
    match stack.pop():
        case Call(args=(Call(state=None) as made, state)) if stack and stack[-1] is made:
            made.state = state


def _extension(code: int) -> Call:
    """Give what a code of `copyreg.add_extension` stands for. The registry holds only names."""
    if names := copyreg._inverted_registry.get(code):  # type: ignore[attr-defined]
        return _named(*names)
    return Call(f"{EXTENSION}{code}")


def _named(module: str, name: str) -> Call:
    if module.startswith("joblib."):
        raise UnsupportedError("joblib puts arrays outside the pickle; read it with joblib.load")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    if module.startswith(("numpy.core.", "numpy._core.")):
        module = "numpy"
    return Call(module + ":" + name)


def _call(callee: Any, args: Any, *, is_new: bool) -> Call:
    if type(args) is not tuple:
        raise ValueError("the arguments of a call are not a tuple")
    if callee.args is not None:
        return Call("operator:call", (callee, *args))
    if callee.name == "copyreg:_reconstructor":
        # Protocols 0 and 1 give the class, its built-in base, and its value as that base.
        kind, _, base = args
        if isinstance(base, Call) and not base.args:
            return Call(kind.name, (), items=base.items[:], pairs=base.pairs[:], is_new=True)
        args = () if base is None else base if type(base) is tuple else (base,)
        return Call(kind.name, args, is_new=True)
    return Call(callee.name, args, is_new=is_new)
