"""Writing results without losing any."""

import os
from pathlib import Path

from arcweld.bench._errors import UsageError


def check_writable(json_file: Path | None, plot_folder: Path | None) -> None:
    """Refuse now what would otherwise fail after the measurements."""
    if json_file:
        if json_file.exists() and not json_file.is_file():
            raise UsageError(f"can't write {json_file}: it is not a regular file")
        if not json_file.parent.is_dir() or not os.access(json_file.parent, os.W_OK):
            raise UsageError(f"can't write {json_file}: {json_file.parent} is not a writable folder")
    if plot_folder:
        existing = next(path for path in (plot_folder, *plot_folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(f"can't write plots to {plot_folder}: {existing} is not a writable folder")


def replace_file(path: Path, content: bytes) -> None:
    """In one step, so that a failed write leaves the old file whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
