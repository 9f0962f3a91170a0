"""A folder's manifest: which sweep it holds, and what made its rows.

Its ``config``, ``parameters`` and ``rows`` describe the table, so they change only when a larger
sweep has finished. ``versions``, ``device``, ``functions`` and ``witnesses`` describe the *maker*
of the first rows, and ``extended_by`` lists any other makers.
"""

import copy
import hashlib
import json
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from rvsd_jax import __version__
from rvsd_jax.files import atomic_write
from rvsd_jax.sweep.config import FORMAT, check_format

MANIFEST, LOCK = "manifest.json", ".lock"
Manifest = dict[str, Any]

_PLATFORM = "versions", "settings", "device", "device_count"
_SETTINGS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"


def _source_digest() -> str:
    """The code changes between releases too, and the version number does not show it."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_SOURCE = _source_digest()  # On import: it is the code that runs, whatever is edited later.


def this_maker(functions: Mapping[str, Any]) -> Manifest:
    """All but the config that could change a row."""
    versions = {x: metadata.version(x) for x in ("jax", "jaxlib", "numpy", "pyarrow")}
    return {
        "versions": versions | {"rvsd-jax": __version__, "rvsd-jax source": _SOURCE},
        "settings": {name: jax.config.values.get(name) for name in _SETTINGS},
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "functions": functions,
    }


def makers(manifest: Manifest) -> list[Manifest]:
    """Whatever may have made rows in the folder."""
    return [manifest, *manifest.get("extended_by", ())]


def same_platform(maker: Manifest, other: Manifest) -> bool:
    """Whether a function that was not edited has the same fingerprint for both."""
    return all(maker.get(name) == other[name] for name in _PLATFORM)


def other_versions(manifest: Manifest, maker: Manifest) -> list[str]:
    """How the makers of the stored rows differ from this one, in words."""

    def facts(x: Manifest) -> dict[str, Any]:
        return x["versions"] | x.get("settings", {}) | {"device": x["device"]}

    now, found = facts(maker), []
    for old in map(facts, makers(manifest)):
        changed = [f"{x} {old[x]} (now {now.get(x)})" for x in old if old[x] != now.get(x)]
        found += changed or ["an earlier rvsd-jax"] * (old != now)
    return list(dict.fromkeys(found))


def with_maker(manifest: Manifest, maker: Manifest, witnesses: Mapping[str, Any]) -> Manifest:
    """The manifest, with this maker on record before it stores a row."""
    manifest = copy.deepcopy(manifest)
    known = next((x for x in makers(manifest) if same_platform(x, maker)), None)
    if known is None:
        manifest.setdefault("extended_by", []).append(known := copy.deepcopy(maker))
    known["functions"] |= maker["functions"]
    known["witnesses"] = known.get("witnesses", {}) | witnesses
    return manifest


def read_manifest(folder: Path) -> Manifest:
    """The manifest of any format that this release reads."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
    except OSError, ValueError, KeyError, TypeError:
        raise ValueError(f"{folder} has no readable {MANIFEST}, so it holds no sweep") from None
    check_format(folder, version)
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the manifest in one step."""
    with atomic_write(folder / MANIFEST, replace=True) as file:
        file.write(json.dumps(manifest | {"format": FORMAT}, indent=1).encode())


@contextmanager
def claim(folder: Path, fresh: Manifest) -> Generator[Manifest]:
    """Hold a folder against other runs, and yield its manifest: ``fresh``, if it has no rows."""
    import filelock

    # A run killed before its manifest leaves only hidden files.
    if folder.exists() and any(not x.name.startswith(".") for x in folder.iterdir()):
        read_manifest(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another sweep is running in {folder}") from None
    with lock:
        if not any(x for pattern in ("*.parquet", "*/*.parquet") for x in folder.glob(pattern)):
            write_manifest(folder, fresh)
        for leftover in (*folder.glob(".*.partial"), *folder.glob("*/.*.partial")):
            leftover.unlink()
        yield read_manifest(folder)
