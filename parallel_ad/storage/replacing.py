"""Replaces a file whole or not at all, and only where a plain write would be allowed."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` unless the block raises."""
    target = Path(path).resolve()  # So that a symbolic link stays one.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    _existing(target, path)
    try:
        workplace = tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent)
    except PermissionError as error:
        raise PermissionError(
            errno.EACCES, f"Cannot save {path}: the folder {target.parent} is write-protected."
        ) from error
    with workplace as folder:
        draft = Path(folder, "draft")
        draft.touch()
        fresh = draft.stat()  # A writer may change the mode: safetensors sets 0600.
        yield draft
        _flush(draft, os.O_RDWR)
        old = _existing(target, path) or fresh  # It may have been protected during the write.
        if os.name == "posix":
            for owner, group in (-1, old.st_gid), (old.st_uid, -1):
                with suppress(OSError):  # Only root may give a file away.
                    os.chown(draft, owner, group)
        draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    if os.name == "posix":
        _flush(target.parent, os.O_RDONLY)


def _existing(target: Path, path: PathLike) -> os.stat_result | None:
    """The file's status, or None. Raises if it is protected, which a rename would ignore."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"Cannot save {path}: it is a folder or a device. Name a file.")
    effective = os.access in os.supports_effective_ids
    # The mode is read too, because `access` lets root write to anything.
    if not (status.st_mode & 0o222 and os.access(target, os.W_OK, effective_ids=effective)):
        raise PermissionError(
            errno.EACCES,
            f"Cannot save {path}: it is write-protected. Name another file, or make it writable.",
        )
    return status


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
