"""The members of a zip archive, as spans."""

import errno
import shutil
import struct
import tempfile
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from relume import UnsupportedError
from relume.foreign._span import Span

_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
_LOCAL_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = 1
_METHODS = {9: "Deflate64", ZIP_BZIP2: "bzip2", ZIP_LZMA: "LZMA", 93: "Zstandard"}


class Zip:
    """A zip archive whose members are read by position, from any thread.

    `entries` lists them as `zipfile.ZipInfo`s, and `comment` is the archive's own. The deflated
    members are all unpacked to one temporary file, when the first is asked for. Use it inside
    `parsing`, which reports a malformed archive as damaged.
    """

    def __init__(self, file: Span) -> None:
        try:
            self._archive = ZipFile(file.stream())
        except BadZipFile as error:
            # zipfile reports a failed read as a bad file, and an outage must not pass for damage.
            if isinstance(cause := error.__context__, OSError) and cause.errno != errno.EINVAL:
                raise cause from None
            raise ValueError(
                "it is cut short, or the list at the end of its zip is broken"
            ) from error
        self._file = file
        self._unpacked: dict[ZipInfo, Span] = {}
        self.entries, self.comment = self._archive.infolist(), self._archive.comment

    def start_of(self, entry: ZipInfo) -> int:
        """Give the position of a member's data in the archive."""
        header = self._file.part(entry.header_offset, _LOCAL_HEADER.size)
        signature, flags, method, name_size, extra_size = _LOCAL_HEADER.unpack(header.read())
        is_encrypted_in_one = (flags ^ entry.flag_bits) & _ENCRYPTED
        if signature != _LOCAL_SIGNATURE or method != entry.compress_type or is_encrypted_in_one:
            raise ValueError(f"the header of {entry.filename!r} is malformed")
        return int(entry.header_offset + header.size + name_size + extra_size)

    def member(self, entry: ZipInfo) -> Span:
        """Give a member's content. Its CRC is checked by the time that any of it is read."""
        self._check_readable(entry)
        if entry.compress_type == ZIP_DEFLATED:
            self._unpacked = self._unpacked or self._unpack()
            return self._unpacked[entry]
        # torch can be told to leave the CRCs out, and it then writes zeros.
        return self._file.part(self.start_of(entry), entry.file_size, crc=entry.CRC or None)

    def close(self) -> None:
        """Close the archive's file, and remove the temporary one."""
        for span in [self._file, *self._unpacked.values()]:
            span.close()

    def _check_readable(self, entry: ZipInfo) -> None:
        """Refuse the other methods, with which zipfile may unpack gigabytes in one read."""
        method, is_encrypted = entry.compress_type, entry.flag_bits & _ENCRYPTED
        if method in (ZIP_STORED, ZIP_DEFLATED) and not is_encrypted:
            return
        self.start_of(entry)  # It is damage unless the member's own header says the same.
        name = _METHODS.get(method, f"method {method}")
        how = "encrypted" if is_encrypted else f"compressed with {name}"
        raise UnsupportedError(
            f"{self._file.where} is {how}, and only a stored or deflated zip is read; unpack it, "
            "and zip it again"
        )

    def _unpack(self) -> dict[ZipInfo, Span]:
        file, places = tempfile.TemporaryFile(), {}
        whole = Span.of(file, self._file.where)
        for entry in self.entries:
            if entry.compress_type == ZIP_DEFLATED and not entry.flag_bits & _ENCRYPTED:
                start = file.tell()
                shutil.copyfileobj(self._archive.open(entry), file)
                places[entry] = start, file.tell() - start
        file.flush()
        whole.size = file.tell()
        return {entry: whole.part(*place) for entry, place in places.items()}
