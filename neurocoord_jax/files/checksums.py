"""Checking a binary file whole before it is parsed, since a parser may misread damage or hang on it.

A sealed file ends in `MARK` and the SHA-256 of everything before the hash. Readers of netCDF and of zip files ignore
what follows their own end, so xarray and NumPy open it as it is.
"""

import hashlib
from pathlib import Path

from neurocoord_jax.exceptions import InputError

MARK = "neurocoord-sha256:"
_DIGITS = 64


def seal(path: Path) -> None:
    """Append the checksum to a finished file."""
    with path.open("rb+") as file:
        checksum = hashlib.file_digest(file, "sha256")
        checksum.update(MARK.encode())
        file.write(f"{MARK}{checksum.hexdigest()}".encode())


def read_checked(path: Path) -> bytes:
    """A file's bytes. If `MARK` is anywhere among them, they must end in their checksum.

    The first release sealed nothing, so a file without the mark passes.
    """
    data = path.read_bytes()
    body, stored = memoryview(data)[:-_DIGITS], data[-_DIGITS:]
    if MARK.encode() in data and hashlib.sha256(body).hexdigest().encode() != stored:
        raise InputError(f"{path} is damaged, or was changed after it was written: it does not match its checksum")
    return data
