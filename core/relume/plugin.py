"""What backends, tools and trainers build on. The built-in ones use nothing else of the core."""

from relume._data.boxes import Box, tiles
from relume._data.paths import Keys, spell
from relume._data.record import Fields, Leaf, Ranked, Record, dig, materialise, nest
from relume._formats.manifest import decode_manifest, encode_manifest
from relume._formats.reader import Reader, Request
from relume._live.walk import describe
from relume._plugins.hooks import hookimpl
from relume._plugins.registry import register
from relume._plugins.roles import Array, Branch, Engine, Format, Framework, Group, Scope, Stage
from relume._plugins.specs import API_VERSION, Backend, FormatSpec, FrameworkSpec, GroupSpec
from relume._ranks.mailbox import Mailbox
from relume._ranks.team import Team
from relume._restore.restore import build_fresh
from relume._save.capture import Snapshot, capture, foreign_record
from relume._storage.location import Location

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
    "Keys",
    "Leaf",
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
    "build_fresh",
    "capture",
    "decode_manifest",
    "describe",
    "dig",
    "encode_manifest",
    "foreign_record",
    "hookimpl",
    "materialise",
    "nest",
    "register",
    "spell",
    "tiles",
]
