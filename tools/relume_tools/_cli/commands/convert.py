"""`relume convert`: writes a checkpoint again."""

from relume_tools._cli.options import Destination, Dtype, Format, Only, Overwrite, Source, Trust
from relume_tools._cli.writing import write_and_announce
from relume_tools._state.files import keep_apart, open_newest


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

    with open_newest(source, trust=trust) as checkpoint:
        keep_apart(destination, checkpoint.path)
        tree = converted(checkpoint.record.tree, dtype=dtype, prefixes=prefixes)
        write_and_announce(
            destination, tree, format=format, overwrite=overwrite, metadata=checkpoint.metadata
        )
