"""A class as the text that a checkpoint stores for it: `module:name`."""

import sys

_STORED_MODULES = {
    "relume._data.boxes": "relume._boxes",
    "relume._data.items": "relume._items",
    "relume._data.report": "relume._report",
}
"""Format 1 knows relume's own classes by these modules, wherever the classes live now."""
_PRESENT_MODULES = {stored: present for present, stored in _STORED_MODULES.items()}


def kind_of(value: object) -> str:
    module = type(value).__module__
    return f"{_STORED_MODULES.get(module, module)}:{type(value).__qualname__}"


def imported_class(kind: str) -> object:
    """Find a class among what is imported already, or give None. A file never causes an import."""
    module, _, name = kind.partition(":")
    found: object = sys.modules.get(_PRESENT_MODULES.get(module, module))
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
