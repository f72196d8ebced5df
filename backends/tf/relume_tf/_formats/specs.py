"""Declares the file formats of TensorFlow and Keras. It imports neither."""

import re

from relume.plugin import FormatSpec, Location

HDF5 = b"\x89HDF\r\n\x1a\n"
ZIP = b"PK"
KERAS_WEIGHTS = "model.weights.h5"

_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_DATA_FILE = re.compile(r"(.*)\.data-\d{5}-of-\d{5}", re.DOTALL)
_STEP_INDEX = re.compile(r"(.*-)(?<![0-9]-of-)([0-9]+)\.index")
"""A name such as T5X's `train_ds-000-of-004.index` counts hosts, and not steps."""
_LATEST = re.compile(rb'model_checkpoint_path: "(?:.*[/\\])?([^/\\"]*-)([0-9]+)"')
"""The first line of the file `checkpoint`, in which a manager names its latest save."""


def prefixes(location: Location) -> list[Location]:
    """Give the TensorFlow checkpoints that a prefix, one of its files, or a folder stands for."""
    if "saved_model.pb" in location.names:
        return _prefixes_in(location / "variables")
    if location.names:
        return _prefixes_in(location)
    name = location.name
    if location.size() is not None:
        data = _DATA_FILE.fullmatch(name)
        if not data and not name.endswith(".index"):
            return []
        name = data[1] if data else name.removesuffix(".index")
    # Looking first for the usual names spares most paths a listing of their parent.
    usual = (".index", ".data-00000-of-00001")
    if all((location.parent / f"{name}{suffix}").size() is None for suffix in usual):
        return []
    return [prefix for prefix in _prefixes_in(location.parent) if prefix.name == name]


def _prefixes_in(folder: Location) -> list[Location]:
    stems = {found[1] for name in folder.names if (found := _DATA_FILE.fullmatch(name))}
    for name in folder.names:
        stem = name.removesuffix(".index")
        if stem != name and stem not in stems and _is_table(folder / name):
            stems.add(stem)
    return [folder / stem for stem in sorted(stems)]


def _is_table(file: Location) -> bool:
    size = file.size() or 0
    return size >= len(_TABLE_MAGIC) and file.read(size - len(_TABLE_MAGIC)) == _TABLE_MAGIC


def _is_tf(location: Location) -> int:
    # A folder of published weights may hold other formats too, which need no TensorFlow.
    return 30 if prefixes(location) else 0


def _tf_step(entry: Location) -> int | None:
    """A step is known by its index, such as `ckpt-7.index`, which TensorFlow writes last."""
    name = _STEP_INDEX.fullmatch(entry.name)
    if not name or entry.size() is None:
        return None
    # A manager that was restored to an earlier save leaves higher numbers behind.
    latest = _LATEST.match((entry.parent / "checkpoint").head)
    is_left_behind = latest and latest[1] == name[1].encode() and int(latest[2]) < int(name[2])
    return None if is_left_behind else int(name[2])


def _is_keras(location: Location) -> int:
    if location.names:
        is_unzipped = KERAS_WEIGHTS in location.names and "config.json" in location.names
        return 30 if is_unzipped else 0
    head = location.head
    if head.startswith(ZIP):
        is_keras_archive = b"keras_version" in head or b"metadata.json" in head[:64]
        return 80 if is_keras_archive else 0
    is_index_of_shards = b'"weight_map"' in head and b".weights.h5" in head
    return 80 if head.startswith(HDF5) or is_index_of_shards else 0


FORMATS = (
    FormatSpec(
        name="tf",
        factory="relume_tf._formats.tf.format:TensorFlowFormat",
        capabilities=frozenset({"write", "contract", "checksums"}),
        requires=("tensorflow",),
        extra="relume[tf]",
        recognise=_is_tf,
        step_of=_tf_step,
        bookkeeping=("save_counter",),
    ),
    FormatSpec(
        name="keras",
        factory="relume_tf._formats.keras:KerasFormat",
        requires=("h5py",),
        extra="relume[tf]",
        recognise=_is_keras,
        kit="relume_tf._kit:KerasFileKit",
    ),
)
