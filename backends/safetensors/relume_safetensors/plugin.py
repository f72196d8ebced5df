"""Declares the roles of this backend."""

from relume.plugin import Backend, FormatSpec, Location, hookimpl
from relume_safetensors._names import MANIFEST, token_of
from relume_safetensors._plain_folder import recognise


def _is_default(location: Location) -> int:
    if any(map(token_of, location.names)):
        return 100
    if MANIFEST not in location.names:
        return 0
    # A checkpoint of plain values has no data file. Other programs also write a manifest.json.
    head = (location / MANIFEST).head
    return 100 if len(location.names) == 1 or b'"checksum"' in head or b'"tree"' in head else 0


@hookimpl
def relume_backend() -> Backend:
    default = FormatSpec(
        name="relume",
        factory="relume_safetensors._format:DefaultFormat",
        capabilities=frozenset(
            {"write", "overwrite", "contract", "checksums", "sharded", "remote"}
        ),
        recognise=_is_default,
    )
    plain = FormatSpec(
        name="safetensors",
        factory="relume_safetensors._plain:PlainFormat",
        capabilities=frozenset({"write", "overwrite", "checksums", "remote"}),
        recognise=recognise,
        suffixes=(".safetensors",),
    )
    return Backend(api=1, formats=(default, plain))
