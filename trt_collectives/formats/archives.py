"""Writes a ``.pt2`` archive without risking the old one, and checks one before it is read. torch does neither."""

import contextlib
import copy
import errno
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_CHUNK_BYTES = 1 << 20
# torch's reader skips a member with this attribute, and returns unwritten memory.
_DOS_FOLDER = 0x10


@contextlib.contextmanager
def replacing(file: Any) -> Iterator[io.BytesIO]:
    """Yields where to write. That then goes to ``file``, a path or a file object.

    It is in memory, since torch's writer ends the process if a write fails or is interrupted.
    """
    yield (content := io.BytesIO())
    content.seek(0)
    with _draft_of(file) if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as destination:
        shutil.copyfileobj(content, destination, _CHUNK_BYTES)


@contextlib.contextmanager
def _draft_of(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """It takes the file's place once it is whole and on disk. A device or a pipe is written as it is."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with draft.open("xb") as file:
            if target.exists():
                for owner in ((-1, target.stat().st_gid), (target.stat().st_uid, -1)):
                    with contextlib.suppress(OSError):
                        os.chown(draft, *owner)
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    # Not every file system syncs a folder, and the save can no longer be undone.
    with contextlib.suppress(OSError):
        flush(target.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def opened(path: Path) -> zipfile.ZipFile:
    _require_whole(path)
    return zipfile.ZipFile(path)


def require_whole_if_ours(file: Any) -> None:
    """``file`` is whatever ``torch.export.load`` was given."""
    with contextlib.ExitStack() as stack:
        try:
            if not isinstance(file, str | os.PathLike):
                stack.callback(file.seek, file.tell())
            elif not os.path.isfile(file):
                return
            with zipfile.ZipFile(file) as archive:
                is_ours = any(_names_our_ops(archive, member) for member in archive.infolist())
        except Exception:
            # torch has its own words for a file whose graph cannot be read.
            return
        if is_ours:
            _require_whole(file)


def _names_our_ops(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    if "/models/" not in member.filename:
        return False
    # Without its CRC, a damaged graph can still be read.
    del (unchecked := copy.copy(member)).CRC
    return b"torch.ops.trt_collectives." in archive.read(unchecked)


def _require_whole(file: Any) -> None:
    if (damage := _damage_of(file)) is not None:
        name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the file")
        raise ValueError(f"{name} is damaged: {damage}; copy it again, or save the model again")


def _damage_of(file: Any) -> str | None:
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                size = 0
                with archive.open(member) as content:
                    while chunk := content.read(_CHUNK_BYTES):
                        size += len(chunk)
                if size != member.file_size or (size and member.external_attr & _DOS_FOLDER):
                    return f"the entry of {member.filename} is wrong"
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        # zipfile has another kind of error for each field that can be wrong.
        return str(error) or type(error).__name__
    return None
