"""How much memory this process may use."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def _own_groups(proc: Path) -> dict[str, PurePosixPath]:
    """The process's control group for memory, by the type of file system that shows it."""
    groups = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return groups


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _limit_files(proc: Path) -> Iterator[Path]:
    """Those of the process's group and of each group above it, as far up as is mounted."""
    groups = _own_groups(proc)
    for line in (proc / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, source = line.partition(" - ")
        if (kind := source.split()[0]) in groups:
            # A container mounts only its own branch of the tree, from ``root`` down.
            root, point = map(_unescaped, mount.split()[3:5])
            group = groups[kind]
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(point, x, _LIMIT_FILES[kind]) for x in (below, *below.parents))


@cache
def memory_limit(proc: Path = Path("/proc/self")) -> int:
    """The machine's bytes of memory, or fewer if a Linux control group limits the process.

    Any enclosing group may hold the limit: Slurm sets it on the job, above the task's own group.
    """
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        for path in _limit_files(proc):
            with suppress(OSError, ValueError):  # The file says "max" if there is no limit.
                limits.append(int(path.read_text()))
    return min(limits)
