"""What backends, tools and trainers build on. The built-in ones use nothing else of the core."""

from relume._contracts.reconstruction import Stage
from relume._contracts.version import API_VERSION
from relume._data.boxes import Box, tiles
from relume._data.casts import cast
from relume._data.leaf import Array, Leaf
from relume._data.paths import Keys, spell
from relume._data.record import Fields, Ranked, Record, dig, materialise, nest
from relume._formats.format import Format, HoldsFiles, LifeCycle
from relume._formats.manifest import decode_manifest, encode_manifest
from relume._formats.reader import Reader, Request
from relume._formats.reshaping.layout import Layout
from relume._formats.unreadable import Unreadable
from relume._live.parts import parts_of
from relume._live.walk import describe
from relume._plugins.hooks import hookimpl
from relume._plugins.optimizers import require_same_class, slots_by_name
from relume._plugins.registry import register
from relume._plugins.roles import Branch, Engine, Framework, Group, Scope
from relume._plugins.specs import Backend, FormatSpec, FrameworkSpec, GroupSpec, LayoutSpec
from relume._ranks.mailbox import Mailbox
from relume._ranks.team import Team
from relume._restore.restore import build_fresh
from relume._save.capture import capture, foreign_record
from relume._save.snapshot import Snapshot
from relume._storage.location import Location
from relume._storage.threads import run_in_threads
from relume._storage.upload import Upload

__all__ = [
    "API_VERSION",
    "Array",
    "Backend",
    "Box",
    "Branch",
    "Engine",
    "Fields",
    "Format",
    "FormatSpec",
    "Framework",
    "FrameworkSpec",
    "Group",
    "GroupSpec",
    "HoldsFiles",
    "Keys",
    "Layout",
    "LayoutSpec",
    "Leaf",
    "LifeCycle",
    "Location",
    "Mailbox",
    "Ranked",
    "Reader",
    "Record",
    "Request",
    "Scope",
    "Snapshot",
    "Stage",
    "Team",
    "Unreadable",
    "Upload",
    "build_fresh",
    "capture",
    "cast",
    "decode_manifest",
    "describe",
    "dig",
    "encode_manifest",
    "foreign_record",
    "hookimpl",
    "materialise",
    "nest",
    "parts_of",
    "register",
    "require_same_class",
    "run_in_threads",
    "slots_by_name",
    "spell",
    "tiles",
]
