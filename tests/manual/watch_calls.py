"""Run `page.py`, and fail unless it gives an example of each method of some public classes.

    python watch_calls.py relume.Run.save relume.Run.path ...

A method has an example if the page calls it, or implements it and that code runs. What relume calls
inside itself does not count. A trainer's hook counts when the trainer calls it.
"""

import inspect
import runpy
import sys
import threading
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

PAGE = str(Path("page.py").absolute())


class Call(NamedTuple):
    qualname: str
    classes: tuple[type, ...]
    """The class of its `self` or `cls`, and the bases of that."""
    on_page: bool
    """Whether the page made the call, or has the code that ran."""


def calls_of_the_page(names):
    """Run the page, and give its calls of functions that have one of these names."""
    calls = set()

    def watch(frame, event, argument):
        if (code := frame.f_code).co_name not in names:
            return
        caller = frame.f_back or frame
        while caller.f_back and caller.f_globals.get("__name__") == "contextlib":
            caller = caller.f_back
        kind = frame.f_locals.get("cls", type(frame.f_locals.get("self")))
        on_page = PAGE in (code.co_filename, caller.f_code.co_filename)
        calls.add(Call(code.co_qualname, getattr(kind, "__mro__", ()), on_page))

    sys.path[0] = str(Path.cwd())
    threading.settrace(watch)
    sys.settrace(watch)
    runpy.run_path(PAGE, run_name="__main__")
    sys.settrace(None)
    return calls


def lacks_an_example(name, calls):
    class_name, _, method = name.rpartition(".")
    kind = resolve_name(class_name)
    value = inspect.getattr_static(kind, method, None)
    if not (inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)):
        return False
    owner, *overridden = [base for base in kind.__mro__ if method in vars(base)]
    if owner is not kind and owner.__name__ in resolve_name("relume.plugin").__all__:
        return False  # Its example is with the public class that it is inherited from.
    is_hook = any(not base.__module__.startswith("relume") for base in overridden)
    is_protocol = getattr(owner, "_is_protocol", False)  # What implements one need not inherit it.

    def is_example(call):
        if call.qualname == f"{owner.__qualname__}.{method}":
            return call.on_page or is_hook
        is_implementation = is_protocol or owner in call.classes
        return call.on_page and is_implementation and call.qualname.endswith(f".{method}")

    return not any(map(is_example, calls))


if __name__ == "__main__":
    members = sys.argv[1:]
    del sys.argv[1:]
    calls = calls_of_the_page({name.rpartition(".")[2] for name in members})
    if lacking := [name for name in members if lacks_an_example(name, calls)]:
        sys.exit(f"no example runs: {' '.join(lacking)}")
