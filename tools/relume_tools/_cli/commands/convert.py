"""`relume convert`: writes a checkpoint again."""

import relume
from relume_tools._cli.options import Destination, Dtype, Format, Only, Overwrite, Source, Trust
from relume_tools._cli.writing import files_to_carry, write_and_announce
from relume_tools._state.files import keep_apart


def convert(
    source: Source,
    destination: Destination,
    format: Format = None,
    prefixes: Only = None,
    dtype: Dtype = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write a checkpoint again, in another format or dtype."""
    from relume_tools._work.convert import converted

    with relume.open(source, trust=trust) as checkpoint:
        keep_apart(destination, checkpoint.path)
        tree = converted(checkpoint.record.tree, dtype=dtype, prefixes=prefixes)
        write_and_announce(
            destination,
            tree,
            format=format,
            overwrite=overwrite,
            metadata=checkpoint.metadata,
            files=files_to_carry(checkpoint, destination, format),
        )
