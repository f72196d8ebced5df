"""From a URL to a client of our own, and from a client to the class that speaks to its store."""

from typing import Any
from weakref import WeakKeyDictionary

from relume._data.errors import UnsupportedError
from relume._storage.remote import RemotePlace

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}
_own_clients: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By the instance that fsspec shares, which stands for one configuration in one process."""


def connect(url: str) -> tuple[Any, str]:
    """Give a URL's file system, or None for a `file://` one, and the path in it."""
    import fsspec  # It is slow to import, and most runs never need it.

    try:
        fs, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        scheme = url.partition("://")[0]
        extra = _EXTRAS.get(scheme.rpartition("::")[2]) if isinstance(error, ImportError) else None
        remedy = f"; install relume[{extra}]" if extra else ""
        raise UnsupportedError(f"cannot use {scheme}://: {error}{remedy}") from error
    if not isinstance(fs.protocol, str) and fs.protocol[0] == "file":
        return None, path
    keeps_listings = type(fs).invalidate_cache is not fsspec.AbstractFileSystem.invalidate_cache
    return (_own_client(fs) if keeps_listings and fs.cachable else fs), path


def _own_client(shared: Any) -> Any:
    """We drop a client's cached listings before each look, and the user's must stay."""
    if shared not in _own_clients:
        options = shared.storage_options | {"skip_instance_cache": True}
        _own_clients[shared] = type(shared)(*shared.storage_args, **options)
    return _own_clients[shared]


def is_s3(fs: Any) -> bool:
    return hasattr(fs, "call_s3")


def place_in(fs: Any, path: str) -> RemotePlace:
    # Each of these modules imports its store's library, which is an extra.
    packages = {kind.__module__.partition(".")[0] for kind in type(fs).__mro__}
    if is_s3(fs):
        from relume._storage.s3 import S3Place

        return S3Place(fs, path)
    if "gcsfs" in packages:
        from relume._storage.gcs import GcsPlace

        return GcsPlace(fs, path)
    if "adlfs" in packages:
        from relume._storage.azure import AzurePlace

        return AzurePlace(fs, path)
    return RemotePlace(fs, path)
