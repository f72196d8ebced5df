"""What backends, tools and trainers build on. The built-in ones use nothing else of the core."""

from relume._boxes import Box, tiles
from relume._capture import Snapshot, capture, foreign_record
from relume._hooks import hookimpl
from relume._location import Location
from relume._mailbox import Mailbox
from relume._manifest import decode_manifest, encode_manifest
from relume._paths import Keys, spell
from relume._protocols import Array, Branch, Engine, Format, Framework, Group, Scope, Stage
from relume._reader import Reader, Request
from relume._record import Fields, Leaf, Ranked, Record, dig, materialise, nest
from relume._registry import register
from relume._restore import build_fresh
from relume._specs import API_VERSION, Backend, FormatSpec, FrameworkSpec, GroupSpec
from relume._team import Team
from relume._walk import describe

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
