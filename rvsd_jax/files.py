"""Writing files so that nothing is lost: whole or not at all, and never over another unasked."""

import os
import secrets
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def atomic_write(path: Path, *, replace: bool) -> Generator[BinaryIO]:
    """A file that appears at ``path`` only once it is complete."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path.touch(exist_ok=False)  # Claim the name, or fail if it was taken meanwhile.
        elif path.exists():
            temporary.chmod(path.stat().st_mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def save_figure(figure: Any, path: Path, *, replace: bool) -> None:
    """Write a Matplotlib figure in the format that the suffix names."""
    with atomic_write(path, replace=replace) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
