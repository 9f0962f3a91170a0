"""Labelled point sets, in families. Those that are ``HELD_OUT`` set no constant."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
from sklearn import datasets

HELD_OUT = "Hopkins155, held out", "Indian Pines", "synthetic, held out"


class Task(NamedTuple):
    family: str
    name: str
    points: np.ndarray
    labels: np.ndarray

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1


def task(family: str, name: str, x: np.ndarray, y: np.ndarray, classes: tuple = ()) -> Task:
    """The points of some classes, which are numbered from 0, or of all."""
    y = np.unique(y.ravel(), return_inverse=True)[1]
    kept = np.isin(y, classes or y)
    name = " ".join([name, *map(str, classes)])
    return Task(
        family, name, np.asarray(x[kept], float), np.unique(y[kept], return_inverse=True)[1]
    )


def motions(data: Path) -> Iterator[Task]:
    """Sequences cut from one video stay together, and every third video is held out."""
    archive = np.load(data / "motion" / "hopkins_half.npz")
    names = sorted(x.removesuffix(".points") for x in archive if x.endswith(".points"))
    held = sorted({name.split("_g")[0] for name in names})[1::3]
    for name in names:
        family = HELD_OUT[0] if name.split("_g")[0] in held else "Hopkins155"
        yield task(family, name, archive[f"{name}.points"], archive[f"{name}.labels"])


def shared(data: Path) -> Iterator[Task]:
    yale = scipy.io.loadmat(data / "faces" / "yaleb10.mat")["obj"][0, 0]
    for classes in ((), (0, 1), (2, 5, 8), (3, 4, 6, 7, 9)):
        yield task("Yale B", "Yale B", yale["X"].T, yale["cids"], classes)
    orl = scipy.io.loadmat(data / "faces" / "ORL_32x32.mat")
    for classes in ((), tuple(range(10)), tuple(range(20, 40, 4))):
        yield task("ORL", "ORL", orl["fea"], orl["gnd"], classes)
    pens = np.load(data / "points" / "pendigits2000.npz")
    for classes in ((), (0, 1, 2), (3, 5, 8, 9), (4, 6, 7)):
        yield task("pendigits", "pendigits", pens["X"], pens["y"], classes)


def bundled() -> Iterator[Task]:
    """From scikit-learn, and the hyperspectral scene that comes with TensorLy."""
    from tensorly.datasets import load_indian_pines

    digits = datasets.load_digits(return_X_y=True)
    for classes in ((), (0, 1, 2), (3, 5, 8), (4, 7, 9), (1, 7), (5, 6, 7, 8, 9)):
        yield task("digits and iris", "digits", *digits, classes)
    yield task("digits and iris", "iris", *datasets.load_iris(return_X_y=True))
    for name in ("wine", "breast_cancer"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield task("wine and cancer", name, x, y)
        yield task(
            "wine and cancer", f"{name}, standardised", (x - x.mean(axis=0)) / x.std(axis=0), y
        )
    scene = load_indian_pines()
    x, y = np.reshape(scene.tensor, (-1, 200))[::7], np.ravel(scene.ticks[0])[::7]
    for classes in ((2, 6, 10, 11), (5, 8, 14), (3, 6, 8, 12, 14)):
        kept = np.isin(y, classes)
        yield task(HELD_OUT[1], f"Indian Pines {classes}", x[kept], y[kept])


def union(
    seed: int,
    dims: tuple[int, ...],
    n: int,
    sizes: int | tuple[int, ...],
    noise: float,
    offset: float = 0.0,
    common: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Points near random subspaces, which share ``common`` directions."""
    rng, counts = np.random.default_rng(seed), np.broadcast_to(sizes, len(dims))
    shared_rows, groups = rng.normal(size=(common, n)), []
    for dim, size in zip(dims, counts, strict=True):
        rows = np.vstack([shared_rows, rng.normal(size=(dim - common, n))])
        groups.append(rng.normal(size=(size, dim)) @ rows + offset * rng.normal(size=n))
    x = np.vstack(groups)
    return x + noise * x.std() * rng.normal(size=x.shape), np.repeat(range(len(dims)), counts)


SYNTHETIC = {
    "synthetic": {
        "dependent": ((2,) * 7, 6, 40, 0.01),
        "noisy": ((5,) * 5, 30, 60, 0.6),
        "large subspaces": ((6,) * 5, 9, 100, 0.01),
        "intersecting": ((8,) * 3, 30, 80, 0.05, 0.0, 5),
        "affine": ((1, 2, 3, 3), 8, 60, 0.1, 1.0),
        "unbalanced": ((2, 3, 4), 12, (300, 40, 15), 0.05),
        "few points": ((4,) * 10, 100, 12, 0.1),
        "hyperplanes": ((3,) * 3, 4, 100, 0.01),
        "lines": ((1,) * 4, 3, 50, 0.02),
        "noisy planes": ((2,) * 4, 4, 40, 0.1),
        "noisy and dependent": ((3,) * 5, 8, 50, 0.3),
        "noisy lines": ((1,) * 3, 3, 60, 0.2),
        "noisy pair": ((3, 3), 5, 80, 0.2),
    },
    HELD_OUT[2]: {
        "many": ((3,) * 20, 15, 30, 0.05),
        "mixed": ((1, 3, 6, 10), 20, 90, 0.1),
        "wide and noisy": ((10,) * 4, 300, 50, 1.0),
        "crossing planes": ((2,) * 3, 3, 120, 0.02),
        "parallel": ((3,) * 3, 10, 70, 0.02, 0.3, 3),
        "rare": ((4, 4, 2), 10, (500, 200, 25), 0.02),
    },
}


def all_tasks(data: Path | None) -> list[Task]:
    """Without the folder of public data, those that come with packages."""
    tasks = [*motions(data), *shared(data)] if data else []
    for family, kinds in SYNTHETIC.items():
        for seed, (name, arguments) in enumerate(kinds.items()):
            tasks.append(task(family, name, *union(seed, *arguments)))
    return [*tasks, *bundled()]
