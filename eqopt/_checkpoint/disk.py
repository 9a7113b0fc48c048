"""Replacing a file so that a kill, a power cut or a full disk leaves a whole one."""

import contextlib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def local_path(path: str | os.PathLike[str], argument: str = "path") -> Path:
    # `Path` turns `gs://bucket` into `gs:/bucket`. One letter is a drive on Windows.
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"`{argument}` must be a local file, but is {os.fspath(path)}. For a "
            "bucket, use Orbax, or mount it."
        )
    found = Path(os.path.expanduser(path))
    if found.is_dir():
        raise IsADirectoryError(
            f"`{argument}` must name a file, but {path} is a directory."
        )
    return found


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file, which takes the place of `path` once it is whole."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.saving-"
    for stale in target.parent.glob(glob.escape(prefix) + "*"):  # left by a kill
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        draft.unlink()
        yield draft
        _sync(draft, os.O_RDWR)
        draft.chmod(mode)  # safetensors ignores the umask
        draft.replace(target)
    # The file is in place. Flushing its folder only hurries the new name to the disk,
    # and neither Windows nor some network file systems can do it.
    with contextlib.suppress(OSError):
        _sync(target.parent, os.O_RDONLY)
