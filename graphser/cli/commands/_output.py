"""Writes to standard output, whatever its encoding. On Windows a redirected one has a code page."""

import io
import sys


def escape_what_cannot_be_encoded() -> None:
    """Let `print` write a character that the encoding lacks as an escape, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_data(text: str) -> None:
    """Write what a program will read, in UTF-8 unless it goes to a terminal. Escapes would alter it."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    else:
        print(text, end="")
