"""Figures and fitted exponents, on a model whose laws are known."""

from itertools import pairwise

import jax
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import rvsd_jax as rv
from rvsd_jax.sweep import fits
from rvsd_jax.sweep.figures import files
from rvsd_jax.sweep.figures.style import series_marks

GRID = {"size": [0.01, 0.1, 1, 10], "power": [1, 2], "side": ["left", "right"]}
RATIO = {"name": "ratio", "x": "size", "y": "low/size", "facet": "side", "title": r"$\bad{$"}


def laws(key, size=1.0, power=1.0, side="left"):
    # P(u < t) = t, so ``low`` has the lower tail t², and ``high`` the upper tail t⁻³.
    u = jax.random.uniform(key)
    return {"low": size**power * u**0.5, "high": u ** (-1 / 3) / size.clip(0.1), "small": u < size}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    config = {"trials": 2000, "grid": GRID, "figure": [RATIO]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "draw", lambda *args: [])
        return rv.run_sweep(config, tmp_path_factory.mktemp("laws"), model=laws, progress=False)


def test_a_ratio_is_taken_in_each_trial_and_facets_share_a_scale(sweep):
    left, right = sweep.plot("ratio").axes
    rows = sweep.trials.to_pandas().query("side == 'left' and power == 2")
    expected = (rows.low / rows["size"]).groupby(rows["size"]).quantile(0.5, interpolation="lower")
    np.testing.assert_allclose(left.lines[1].get_ydata(), expected)
    assert [x.get_title("left") for x in (left, right)] == ["left", "right"]
    assert left.get_ylim() == right.get_ylim() and left.get_yscale() == "log"


def test_exponents_have_intervals_and_ranges(sweep):
    where = {"side": "left"}
    found = sweep.fits(kind="tails", x="size", y="low", where=where).to_pylist()
    assert [x["exponent"] for x in found] == pytest.approx([1, 2])
    assert all(1.6 < x["tail_exponent_low"] < 2 < x["tail_exponent_high"] < 2.5 for x in found)
    where["power"] = 1
    keys = {"kind": "tails", "tail": "upper", "tail_share": 0.3, "fit": [0.05, 20]}
    (found,) = sweep.fits(x="size", y="high", where=where, **keys).to_pylist()
    assert (found["exponent"], found["x_from"], found["x_to"]) == pytest.approx((-1, 0.1, 10))
    assert 2.5 < found["tail_exponent_low"] < 3 < found["tail_exponent_high"] < 3.5


def test_intervals_cover_the_truth_although_points_share_their_trials(monkeypatch):
    monkeypatch.setattr(fits, "_RESAMPLES", 100)
    rng, x, covered = np.random.default_rng(0), np.array([1.0, 3, 10]), []
    for _ in range(50):
        shared, own = rng.uniform(size=300), rng.lognormal(size=(3, 300))
        tail = fits.tail_exponent(x[:, None] * shared, 0.2, upper=False)
        power = fits.power_exponent(x, x[:, None] ** 0.5 * shared * own)
        covered.append([tail.low < 1 < tail.high, power.low < 0.5 < power.high])
    assert np.all(np.mean(covered, axis=0) >= 0.86)


def test_legends_cover_no_panel_and_every_axis_has_tick_labels(sweep):
    where = {"side": "left"}
    figure = sweep.plot(
        x="size",
        title=RATIO["title"],
        where=where,
        panel=[
            {"y": ["low", "high"], "xlim": [0.9, 1.1], "xscale": "log"},
            {"y": "small", "x": "side", "where": {"size": 0.1}},
            {"kind": "phase", "y": "power", "value": "low"},
        ],
    )
    figure.draw_without_rendering()
    legends = [*figure.legends, *filter(None, (x.get_legend() for x in figure.axes))]
    assert len(legends) == 2
    for axes in figure.axes[:3]:
        assert not any(x.get_window_extent().overlaps(axes.bbox) for x in legends)
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
            assert sum(low <= x <= high and bool(y.get_text()) for x, y in ticks) >= 2


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_series_differ_in_grey_and_in_their_markers(count):
    marks = [series_marks(k, count) for k in range(count)]
    greys = [np.dot(to_rgb(x["color"]), [0.299, 0.587, 0.114]) for x in marks]
    assert all(a - b > 0.08 for a, b in pairwise(greys)) and greys[0] < 0.75
    assert len({x["marker"] for x in marks}) == count


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"y": "low/sise"}, "did you mean 'size'"),
        ({"y": "low/side"}, "unknown column"),
        ({"facet": "size"}, "unknown facet"),
        ({"ylim": [2, 1]}, "the lower first"),
        ({"where": {"power": 3}}, "not in the grid"),
        ({"fit": [5, 50]}, "two positive values"),
        ({"titel": "a"}, "did you mean 'title'"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_named(sweep, keys, message):
    with pytest.raises(ValueError, match=message):
        sweep.plot(**{"x": "size", "y": "low"} | keys)
