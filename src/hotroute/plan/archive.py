"""The container: an uncompressed ZIP whose members start on page boundaries, so that they are mapped, not read."""

import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from hotroute.core import limits
from hotroute.core.tensors import Array, raw_bytes
from hotroute.plan.codec import Malformed

PAGE = 4096
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and of the extra fields
_SIGNATURE = b"PK\x03\x04"
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")  # zipalign's extra field: its id, its length and the alignment; then zeros
_PADDING_ID = 0xD935


def as_bytes(chunk: bytes | Array) -> Array:
    """The bytes of `chunk` as a flat uint8 array, without a copy if it is C-contiguous."""
    if isinstance(chunk, np.ndarray):
        return raw_bytes(chunk)
    return np.frombuffer(chunk, np.uint8)


def write_archive(file: BinaryIO, members: Mapping[str, Sequence[bytes | Array]]) -> None:
    """Writes each member as the concatenation of its chunks. The bytes depend on nothing else, not even the time."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, chunks in members.items():
            info = zipfile.ZipInfo(name)
            info.create_system, info.external_attr = 3, 0o644 << 16
            header = _LOCAL_HEADER.size + len(name.encode()) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + header) % PAGE
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, PAGE) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(as_bytes(chunk).data)
            info.extra = b""  # The central directory needs no padding.


def begins_with(file: BinaryIO, name: str) -> bool:
    """Whether `file` starts like an archive whose first member is `name`. This still holds for one cut short."""
    head = file.read(_LOCAL_HEADER.size + len(name))
    return head.startswith(_SIGNATURE) and head[_LOCAL_HEADER.size :] == name.encode()


class Archive:
    """An open archive. Its members are read-only views that outlive both it and the file."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                entries = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error):
            raise Malformed("its table of contents is missing or unreadable, so it was probably cut short") from None
        limits.ARCHIVE_MEMBERS.check(len(entries), name)
        if isinstance(file, io.BytesIO):
            self._data = np.frombuffer(file.getvalue(), np.uint8)
        else:
            self._data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self._entries: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            if entry.compress_type != zipfile.ZIP_STORED:
                raise Malformed(f"its member {entry.filename} is compressed")
            if self._entries.setdefault(entry.filename, entry) is not entry:
                raise Malformed(f"it has two members called {entry.filename}")
        if sum(entry.file_size for entry in entries) > self._data.size:
            raise Malformed("its members are longer than the file")

    def length(self, name: str) -> int:
        return self._entries[name].file_size if name in self._entries else 0

    def member(self, name: str, check_up_to: float = float("inf")) -> Array:
        """A member's bytes. Its checksum is verified unless it is longer than `check_up_to`."""
        if name not in self._entries:
            raise Malformed(f"its member {name} is missing")
        entry = self._entries[name]
        header = self._data[max(entry.header_offset, 0) :][: _LOCAL_HEADER.size].tobytes()
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_SIGNATURE):
            raise Malformed(f"its member {name} is not where the table of contents says")
        start = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[1:])
        content = self._data[start : start + entry.file_size]
        if content.size != entry.file_size or entry.file_size != entry.compress_size:
            raise Malformed(f"its member {name} is not as long as the table of contents says")
        if content.size <= check_up_to and zlib.crc32(content.data) != entry.CRC:
            raise Malformed(f"its member {name} fails its checksum")
        return content
