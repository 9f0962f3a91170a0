"""Measure each claim of the exposition, and write the manual's page on them.

python -m experiments.claims [FOLDER]

Every number and verdict on the page is filled in here. FOLDER keeps the sweeps behind them.
"""

import sys
import tempfile
from pathlib import Path
from string import Template
from typing import Any

import jax
import numpy as np

import rvsd_jax as rv
from rvsd_jax.sweep.figures.curves import interval
from rvsd_jax.sweep.fits import Estimate, power_exponent, tail_exponent
from rvsd_jax.sweep.noise import trial_keys
from rvsd_jax.sweep.summary import Cells

PAGE = Path(__file__).parents[1] / "docs" / "claims.md"
SMALL = [0.01, 0.03, 0.1]
"""The smoothing sizes over which exponents are fitted."""
PLANES, PLAIN_TRIALS = (2, 2, 2), 20


class Study:
    """A finished sweep, whose trials are picked by the values of its parameters."""

    def __init__(self, folder: Path, model: str, trials: int, *metrics: str, **grid: Any) -> None:
        config = {"model": model, "trials": trials, "metrics": metrics, "grid": grid}
        sweep = rv.run_sweep(config, folder, progress=False)
        assert sweep is not None
        self.sweep, self.cells = sweep, Cells(sweep.folder, sweep.manifest)

    def __call__(self, quantity: str, **point: Any) -> np.ndarray:
        """The trials at a point; a parameter that is left out takes its first value."""
        first = {name: values[0] for name, values in self.cells.grid.items()}
        return self.cells.values(quantity)[self.cells.index(first | point)]

    def power(self, quantity: str, x: str, values: list[float], **point: Any) -> str:
        """The exponent of a quantity's median in x."""
        rows = np.array([self(quantity, **{x: value}, **point) for value in values])
        return interval(power_exponent(np.array(values), rows))


def short(value: float) -> str:
    """Two significant digits."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if 10 <= rounded < 1e6 else f"{rounded:.2g}".replace("e-0", "e-")


def middle(values: np.ndarray) -> str:
    return short(np.nanmedian(values))


def share(holds: Any) -> str:
    return f"{100 * np.mean(holds):.0f}%"


def table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tail(values: np.ndarray, upper: bool = False) -> Estimate:
    return tail_exponent(np.atleast_2d(values), 0.1, upper)


def violations(study: Study) -> str:
    """How often a link of the chain is above its bound, where the chain applies."""
    values = study.cells.values
    error = "block_error" if "block_error" in study.cells.measured else "error"
    broken, applies = values(error) > values("bound"), values("applies") == 1
    for link in ("operator", "null_space", "projectors"):
        broken |= values(link) > values(f"{link}_bound")
    return f"{np.sum(broken & applies)} violations in the {applies.sum():,} trials where it applies"


def decomposition(folder: Path) -> dict[str, str]:
    """The claims on the published method itself."""
    kappas, levels = [10, 1, 100], [1e-9, 0, 1e-7, 1e-5]
    grid = {"kappa": kappas, "noise": levels, "method": "published"}
    study = Study(folder / "planted", "planted", 1000, "bound", **grid)
    links = "operator", "null_space", "projectors"
    gap, error = np.log(study("eigenvalue_gap")), np.log(study("error"))
    smallest = gap < np.quantile(gap, 0.1)
    return {f"loss_{x}": middle(study(f"{x}_bound/{x}")) for x in links} | {
        "exact": middle(study("error", noise=0)),
        "exact_worst": short(study("error", noise=0).max()),
        "least_sigma": short(study("sigma").min()),
        "violations": violations(study),
        "loss_chain": middle(study("bound/error")),
        "reach": share(study("applies", noise=1e-7)),
        "beyond_reach": share(study("applies", noise=1e-5)),
        "noise_power": study.power("error", "noise", [1e-9, 1e-7, 1e-5]),
        "kappa_power": study.power("error", "kappa", [10, 100]),
        "gap_tail": interval(tail(np.array([study("eigenvalue_gap", kappa=x) for x in kappas]))),
        "small_gap": short(np.exp(np.median(gap) - np.median(gap[smallest]))),
        "small_gap_cost": short(np.exp(np.median(error[smallest]) - np.median(error))),
    }


def eigenvectors() -> dict[str, str]:
    """The eigenvector theorem, and the two slips around it."""
    rng = np.random.default_rng(0)
    matrices, changes = rng.normal(size=(2, 1000, 3, 3))
    found = jax.vmap(rv.eigenvector_bound)(matrices, 1e-6 * changes)
    measured, bound = (np.asarray(x)[np.asarray(found.applies)] for x in found.vectors)
    # Without noise, multiplication by an element has the block projectors as its eigenvectors.
    misses = []
    for _ in range(200):
        left, right = np.linalg.qr(rng.normal(size=(2, 9, 9)))[0]
        basis = left * np.geomspace(1, 10, 9) @ right
        blocks = zip(np.split(basis, 3, axis=1), np.split(np.linalg.inv(basis), 3), strict=True)
        projectors = np.linalg.qr(np.array([(u @ dual).ravel() for u, dual in blocks]).T)[1]
        projectors /= np.linalg.norm(projectors, axis=0)
        product = projectors * rng.normal(size=3) @ np.linalg.inv(projectors)
        cosines = np.abs(np.linalg.svd(product)[2] @ projectors)
        misses.append(np.sqrt(1 - cosines.max(axis=0).min() ** 2))
    return {
        "eigenvector": f"{np.sum(measured > bound)} violations in {len(bound):,} Gaussian matrices",
        "loss_eigenvector": middle(bound / measured),
        "singular_miss": middle(np.array(misses)),
    }


def exponents(name: str, study: Study, error: str, sizes: list[float], **point: Any) -> list[str]:
    """A row of the exponents of σ, κ(M) and the error in the smoothing size."""
    powers = [study.power(x, "smoothing", sizes, **point) for x in ("sigma", "basis_kappa", error)]
    sigma = [study("sigma", smoothing=x, **point) for x in sizes]
    return [name, short(np.min(sigma)), *powers]


def polish_row(name: str, errors: list[np.ndarray], started: Any) -> list[str]:
    """The errors of the published and the spectral method and after polish, with a verdict."""
    gain = round(np.median(errors[1]) / np.median(errors[2]), 1)
    source = "RVSD" if gain < 2 else "the polish" if np.mean(started) >= 0.5 else "another start"
    return [name, *map(middle, errors), f"{gain:.1f}", share(started), f"**{source}**"]


def clustering(folder: Path) -> tuple[dict[str, str], list[list[str]], list[list[str]]]:
    """The smoothed analysis, and what the default adds to the decomposition."""
    grid = {"smoothing": [*SMALL, 0.3, 1], "noise": [1e-12, 1e-3, 3e-2]}
    metrics = "conditioning", "bound"
    published = Study(folder / "planes", "clustering", 200, *metrics, method="published", **grid)
    spectral = Study(folder / "whitened", "clustering", 200, **grid)
    rows = [exponents("three planes in R⁶, degree 2", published, "error", SMALL)]
    for name, size in (
        ("the same, degree 3", {"degree": 3}),
        ("the same, degree 4", {"degree": 4}),
        ("in R¹², degree 2", {"n": 12}),
    ):
        options = {"smoothing": SMALL, "noise": 1e-10, "method": "published", **size}
        study = Study(folder / f"planes{len(rows)}", "clustering", 30, "conditioning", **options)
        rows.append(exponents(name, study, "error", SMALL))

    polished = []
    for smoothing, noise in ((1, 1e-3), (1, 3e-2), (0.3, 3e-2)):
        point, errors, started = {"smoothing": smoothing, "noise": noise}, [], []
        for number in range(PLAIN_TRIALS):
            truth = rv.planted_subspaces(trial_keys(0, number).model, PLANES, 6, **point)
            found = rv.cluster_subspaces(truth.points, dims=PLANES, affine=False, check=False)
            errors.append(rv.match_blocks(found.bases, truth.bases).distances.max())
            started.append(found.start == "decomposition")
        before = [x("error", **point)[:PLAIN_TRIALS] for x in (published, spectral)]
        name = f"clustering, ρ = {smoothing}, noise {noise}"
        polished.append(polish_row(name, [*before, np.array(errors)], started))

    counts = [3, 4, 7, 8]
    study = Study(folder / "independence", "independence", 20, s=counts, degree=[2, 3])
    independent = [
        [f"degree {degree}", *(share(study("independent", s=s, degree=degree)) for s in counts)]
        for degree in (2, 3)
    ]
    kappas = np.array([published("basis_kappa", smoothing=x) for x in SMALL])
    values = {
        "independent": table(independent),
        "planes_violations": violations(published),
        "kappa_tail": interval(tail(kappas, upper=True)),
        "sigma_tail": interval(tail(np.array([published("sigma", smoothing=x) for x in SMALL]))),
        "whitened_power": spectral.power("gap", "smoothing", SMALL),
    }
    panels = [[name] for name in ("sigma", "basis_kappa", "error/noise")]
    figure = published.sweep.plot(x="smoothing", y=panels, where={"noise": 1e-12}, fit=[0.01, 0.1])
    figure.savefig(PAGE.with_suffix(".png"), dpi=150)
    return values, rows, polished


def application(
    folder: Path, model: str, error: str, trials: int, cases: dict[str, Any], **grid: Any
) -> tuple[Study, list[list[str]]]:
    """The published method's study, and the rows on polish for these cases."""
    published = Study(folder / model, model, trials, "conditioning", method="published", **grid)
    for name in next(iter(cases.values())):  # Polish is slow where it is hopeless.
        grid[name] = sorted({point[name] for point in cases.values()})
    spectral = Study(folder / f"{model}_spectral", model, trials, polish=[False, True], **grid)
    rows = []
    for name, point in cases.items():
        errors = [published(error, **point), *(spectral(error, polish=x, **point) for x in (0, 1))]
        rows.append(polish_row(name, errors, spectral("from_decomposition", polish=1, **point)))
    return published, rows


def main(folder: Path) -> None:
    values, smoothed, polished = clustering(folder)
    values |= decomposition(folder) | eigenvectors()

    points = (1, 1e-3), (0.3, 1e-3), (0.3, 3e-2)
    cases = {f"CP, ρ = {x}, noise {y}": {"smoothing": x, "noise": y} for x, y in points}
    grid = {"n": 6, "rank": 3, "smoothing": [*SMALL, 0.3, 1], "noise": [1e-12, 1e-3, 3e-2]}
    study, rows = application(folder, "smoothed_tensor", "error", 30, cases, **grid)
    smoothed.append(exponents("CP, three terms with sides of 6", study, "error", SMALL))
    polished += rows

    cases = {f"mixture, ρ = {x}": {"smoothing": x} for x in (2, 1, 0.5)}
    grid = {"samples": 5000, "smoothing": [0.5, 1, 2]}
    study, rows = application(folder, "smoothed_mixture", "parameter_error", 20, cases, **grid)
    name = "three spherical Gaussians in R⁸"
    smoothed.append(exponents(name, study, "parameter_error", grid["smoothing"]))

    values |= {"smoothed": table(smoothed), "polished": table(polished + rows)}
    template = Template(Path(__file__).with_name("claims.template").read_text(encoding="utf-8"))
    PAGE.write_text(template.substitute(values), encoding="utf-8")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
