"""Says what a file is when it is not a graphser file."""

import codecs
import enum

from graphser._core.storage.header import LENGTH_SIZE, OPENING, damaged
from graphser.errors import FormatError

SNIFFED_BYTES = 512  # that are read of a file, to tell what it is

_FROM_TORCH = (
    "graphser.load never unpickles. Read weights with graphser.state_dict or graphser.load_into. For a model "
    "that you trust, load it with torch.load (or pickle) and write it with graphser.save."
)
_ZIP = b"PK\x03\x04"
_SQLITE = b"SQLite format 3\0"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_SIGNATURES = [
    (_ZIP, f"is a zip archive, as torch.save writes. {_FROM_TORCH}"),
    *[(pickle, f"is a pickle, or a file of an old torch.save. {_FROM_TORCH}") for pickle in _PICKLES],
    (b"\x1f\x8b", "is compressed with gzip. Unpack it first, or pass gzip.open(path)."),
    (b"BZh", "is compressed with bzip2. Unpack it first."),
    (b"\xfd7zXZ", "is compressed with xz. Unpack it first."),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it first."),
    (b"version https://git-lfs", "is a Git LFS pointer, not the model. Fetch it with `git lfs pull`."),
]


class FileKind(enum.Enum):
    GRAPHSER = enum.auto()  # or a damaged one
    SAFETENSORS = enum.auto()
    TORCH = enum.auto()  # of `torch.save`, or any other zip archive or pickle
    JSON = enum.auto()
    SQLITE = enum.auto()  # as a repository is
    OTHER = enum.auto()


def kind_of_file(start: bytes) -> FileKind:
    """Tell what a file is that opens with these bytes."""
    text = start[LENGTH_SIZE : LENGTH_SIZE + len(OPENING)]
    if _resembles_opening(text):
        return FileKind.GRAPHSER
    if text.startswith(b"{") and start[4:8] == bytes(4):  # JSON, after a length below 4 GiB
        return FileKind.SAFETENSORS
    if start.startswith((_ZIP, *_PICKLES)):
        return FileKind.TORCH
    if start.startswith(_SQLITE):
        return FileKind.SQLITE
    return FileKind.JSON if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") else FileKind.OTHER


def explain_foreign(start: bytes, label: str) -> FormatError:
    """Return the error for a file that opens with these bytes."""
    if not start:
        return FormatError(f"{label} is empty. Save, copy or download it again.")
    kind = kind_of_file(start)
    if kind is FileKind.GRAPHSER:
        return damaged(label, "the start of its header is broken or cut short")
    if kind is FileKind.SAFETENSORS:
        return FormatError(
            f"{label} is a plain safetensors file: it has weights, but no graph at the start of its header. "
            "Build the model and fill it with graphser.load_into. graphser.state_dict reads the weights "
            "alone, as safetensors.torch.load_file does."
        )
    for signature, message in _SIGNATURES:
        if start.startswith(signature):
            return FormatError(f"{label} {message}")
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        return FormatError(
            f"{label} is an HTML or XML page, probably an error or log-in page from a download. "
            "Open it to see, and download the model from its direct link."
        )
    return FormatError(f"{label} is not a graphser file. Pass a file that graphser.save wrote.")


def _resembles_opening(text: bytes) -> bool:
    """Tell whether a text is the opening of a graphser header, cut short or with up to two wrong bytes."""
    if not text:
        return False
    matching = sum(found == expected for found, expected in zip(text, OPENING))
    return OPENING.startswith(text) or matching >= len(OPENING) - 2
