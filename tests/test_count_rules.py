"""The rules that the search for a count obeys, on seeded random problems of every kind."""

import json

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import rvsd_jax as rv
from rvsd_jax.core.verdict import TRUSTED
from rvsd_jax.discovery import commutator, thresholds
from rvsd_jax.discovery.fit import Fit
from tests.truth import conditioned, distance, error, noisy, normal, plant, worst

KINDS = ("orthogonal", "similarity", "congruence", "equivalence")
SIZES = (2, 3, 4)
every_kind = pytest.mark.parametrize("kind", KINDS)


def seeded(test):
    return settings(max_examples=4)(given(seed=st.integers(0, 10**6))(test))


def gaussian(rng, sizes=SIZES, m=5):
    return [normal(rng, m, d, d) for d in sizes]


def hidden(rng, kind, blocks, noise=0.0):
    """The blocks in a random basis of the kind, and their subspaces."""
    ends = np.cumsum([b.shape[2] for b in blocks])
    basis = conditioned(rng, ends[-1], 1 if kind == "orthogonal" else 4)
    right = np.linalg.inv(basis)
    left = {"congruence": right.T, "equivalence": conditioned(rng, ends[-1], 4)}.get(kind, basis)
    diagonal = np.array([scipy.linalg.block_diag(*x) for x in zip(*blocks, strict=True)])
    return noisy(rng, left @ diagonal @ right, noise), np.split(basis, ends[:-1], 1)


def search(b, kind, **options):
    if kind == "equivalence":
        return rv.decompose(b, **options)
    return rv.block_diagonalize(b, kind, **options)


def subspaces(b, kind, **options):
    out = search(b, kind, **options)
    if kind == "equivalence":
        return out.u_subspaces()
    return np.split(np.asarray(out.basis), np.cumsum(out.sizes)[:-1], 1)


def sizes(b, kind, **options):
    return tuple(x.shape[1] for x in subspaces(b, kind, **options))


@every_kind
@seeded
def test_units_order_and_redundant_matrices_change_nothing(kind, seed):
    rng = np.random.default_rng(seed)
    b, truth = hidden(rng, kind, gaussian(rng), noise=rng.choice([0, 1e-6]))
    for changed in (
        b * 10 ** rng.uniform(-6, 6, (5, 1, 1)),
        b[rng.permutation(5)],
        [*b, b[2]],
        [np.tensordot(normal(rng, 5), b, 1), *b],
        [*b, b[0] * 0.7 + b[0] * 0.2 - b[0] * 0.9],
        [1e-17 * normal(rng, 9, 9), *b],
    ):
        assert worst(subspaces(np.array(changed), kind), truth) < 1e-4


@pytest.mark.parametrize("kind", KINDS[1:])
@seeded
def test_a_channels_units_change_nothing(kind, seed):
    rng = np.random.default_rng(seed)
    b, truth = hidden(rng, kind, gaussian(rng), noise=rng.choice([0, 1e-6]))
    units = 10 ** rng.uniform(-4, 4, 9)
    left = {"similarity": 1 / units, "congruence": units, "equivalence": units[::-1]}[kind]
    found = subspaces(left[:, None] * b * units, kind)
    assert worst([units[:, None] * x for x in found], truth) < 1e-4


@every_kind
@seeded
def test_a_dead_channel_adds_one_zero_block(kind, seed):
    rng = np.random.default_rng(seed)
    b, _ = hidden(rng, kind, gaussian(rng), noise=rng.choice([0, 1e-4]))
    dead = rng.integers(10)
    assert sizes(np.insert(np.insert(b, dead, 0, 1), dead, 0, 2), kind) == (1, *SIZES)


@every_kind
@seeded
def test_exact_blocks_are_found_however_weak_or_alike(kind, seed):
    rng = np.random.default_rng(seed)
    blocks = gaussian(rng)
    blocks[seed % 3] *= 10 ** -rng.uniform(4, 8)
    b, truth = hidden(rng, kind, blocks)
    assert worst(subspaces(b, kind), truth) < 1e-5
    first, change, other = gaussian(rng, (3, 3, 3))
    b, truth = hidden(rng, kind, [first, first + 10 ** -rng.uniform(2, 6) * change, other])
    assert worst(subspaces(b, kind), truth) < 1e-5
    assert search(b, kind).classes.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "m"), [*zip(KINDS[:3], (1, 1, 2), strict=True), ("congruence", 4)]
)
def test_hundreds_of_blocks(kind, m):
    rng = np.random.default_rng(m)
    b, truth = hidden(rng, kind, list(rng.lognormal(size=(200, m, 1, 1))))
    found, truth = (np.hstack(x) for x in (subspaces(b, kind), truth))
    shares = np.abs(np.linalg.solve(truth, found))
    assert sizes(b, kind) == (1,) * 200
    assert np.sort(shares / shares.max(axis=0), axis=0)[-2].max() < 1e-6


@seeded
def test_jordan_blocks_stay_whole(seed):
    rng = np.random.default_rng(seed)
    dims = tuple(sorted(rng.integers(1, 5, 3).tolist()))
    blocks = [
        (x * np.eye(d) + np.eye(d, k=1))[None] for x, d in zip((-2, 0.5, 3), dims, strict=True)
    ]
    assert sizes(hidden(rng, "similarity", blocks)[0], "similarity") == dims


@every_kind
@seeded
def test_rounded_input_gives_the_exact_blocks(kind, seed):
    rng = np.random.default_rng(seed)
    twin, other = gaussian(rng, (2, 3))
    for blocks in ([twin, twin, twin, other], gaussian(rng)):
        b, _ = hidden(rng, kind, blocks)
        for stored in (b.astype(np.float32), np.char.mod("%.6g", b).astype(float), b.round(6)):
            assert sizes(stored, kind) == tuple(x.shape[2] for x in blocks)


@seeded
def test_an_ok_split_is_one_that_the_count_confirms(seed):
    truth = plant(seed, SIZES, noise=np.random.default_rng(seed).uniform(0.01, 0.12))
    out = rv.decompose(truth.operators, check=False)
    if out.ok:
        assert out.uncertainty < TRUSTED
    if out.ok and out.num_blocks > 1:
        assert rv.decompose(truth.operators, out.num_blocks).ok


def test_five_percent_noise():
    truths = [plant(seed, SIZES, noise=0.05) for seed in range(12)]
    outs = [rv.decompose(x.operators, check=False) for x in truths]
    errors = [error(out, x) for out, x in zip(outs, truths, strict=True) if out.ok]
    assert len(errors) >= 10 and max(errors) < 0.5


@every_kind
@seeded
def test_one_block_is_a_finding(kind, seed):
    rng = np.random.default_rng(seed)
    out = search(hidden(rng, kind, gaussian(rng, (6,)))[0], kind)
    (level,) = out.levels
    assert out.ok and np.isnan(level.noise) and 0.03 < out.next_residual < 1
    assert kind != "equivalence" or np.isnan(out.noise)


def test_a_search_that_does_not_settle_is_not_ok(monkeypatch):
    monkeypatch.setattr(commutator, "STEPS", 3)
    with pytest.raises(rv.DecompositionError, match="did not settle"):
        rv.block_diagonalize(normal(np.random.default_rng(0), 3, 24, 24), "similarity")


def nested(rng, kind):
    """Blocks (4, 5) at 1e-12, of which the second is (2, 3) at 1e-4."""
    inner = np.array(
        [scipy.linalg.block_diag(*x) for x in zip(*gaussian(rng, (2, 3)), strict=True)]
    )
    return hidden(rng, kind, [normal(rng, 5, 4, 4), noisy(rng, inner, 1e-4)], 1e-12)[0]


@every_kind
@seeded
def test_nested_answers_are_listed_and_tol_picks_one(kind, seed):
    b = nested(np.random.default_rng(seed), kind)
    levels = search(b, kind).levels
    assert [len(x.sizes) for x in levels] == [2, 3]
    assert [sizes(b, kind, tol=x.noise) for x in levels] == [(4, 5), SIZES]
    assert [sizes(b, kind, tol=x) for x in (1e-9, 1e-3)] == [(4, 5), SIZES]


@pytest.mark.parametrize("command", ["decompose", "blockdiag"])
def test_commands_print_the_levels(command, rvsd):
    np.save("b.npy", nested(np.random.default_rng(0), "orthogonal"))
    assert rvsd(command, "b.npy")[1].count("--tol ") == 3
    assert len(json.loads(rvsd(command, "b.npy", "--tol", 1e-3, "--json")[1])["classes"]) == 3


def test_the_method_is_honoured_or_not_claimed(rvsd):
    rng = np.random.default_rng(0)
    b, _ = hidden(rng, "equivalence", gaussian(rng), 1e-3)
    for method in ("spectral", "refined"):
        found, counted = (rv.decompose(b, count, method=method) for count in (None, 3))
        np.testing.assert_array_equal(found.u_basis, counted.u_basis)
    np.save("b.npy", hidden(rng, "equivalence", gaussian(rng, (3,)) * 2)[0])
    assert json.loads(rvsd("decompose", "b.npy", "--json")[1])["method"] == "search"


def test_plain_and_jitted_calls_with_sizes_agree():
    def call(b):
        return rv.block_diagonalize(b, "congruence", sizes=(3, 2), check=False)

    rng, jitted = np.random.default_rng(0), jax.jit(call)
    for noise, dims in ((0, (2, 3)), (1e-6, (2, 3)), (1e-2, (2, 3)), (0, (1, 4)), (0, (5,))):
        b, _ = hidden(rng, "congruence", gaussian(rng, dims), noise)
        plain, traced = call(b), jitted(b)
        assert plain.ok and traced.ok and (plain.residual < 0.05) == (dims == (2, 3))
        assert distance(plain.basis[:, :3], traced.basis[:, :3]) < 1e-8


@pytest.mark.parametrize("noise", [1e-11, 1e-8, 1e-5])
@pytest.mark.parametrize("dims", [(1, 1, 2, 20, 40), (4,) * 16])
def test_light_noise_in_large_orthogonal_problems(dims, noise):
    rng = np.random.default_rng(0)
    b, truth = hidden(rng, "orthogonal", gaussian(rng, dims), noise)
    for matrices in (b, b + b.mT):
        out = rv.block_diagonalize(matrices)
        assert out.sizes == dims and noise / 3 < out.residual < 1.5 * noise
        np.testing.assert_allclose(out.basis.T @ out.basis, np.eye(64), atol=1e-11)
        assert worst(subspaces(matrices, "orthogonal"), truth) < 5 * noise


def test_few_numbers_decide_the_search():
    assert 0 < sum(name.isupper() for name in vars(thresholds)) <= 15


@pytest.mark.parametrize(("kappa", "noise"), [(100, 1e-4), (1000, 1e-6)])
def test_a_count_accepts_accurate_answers_however_ill_conditioned(kappa, noise):
    truths = [plant(seed, (2, 3), kappa=kappa, noise=noise) for seed in range(100)]
    outs = [rv.decompose(x.operators, 2, check=False) for x in truths]
    errors = np.array([error(out, x) for out, x in zip(outs, truths, strict=True)])
    ok = np.array([out.ok for out in outs])
    assert (
        np.sum(errors < 0.02) > 90 and ok[errors < 0.02].mean() >= 0.99 and errors[ok].max() < 0.5
    )


def test_a_count_refuses_few_random_operators():
    rng = np.random.default_rng(0)
    assert not any(rv.decompose(normal(rng, 3, 4, 4), 2, check=False).ok for _ in range(30))


def test_a_fit_that_runs_into_a_singular_basis_is_dropped(monkeypatch):
    def singular(self, damping):
        return Fit(self.problem, self.split._replace(basis=0 * self.split.basis), True)

    b = normal(np.random.default_rng(0), 5, 4, 4)
    monkeypatch.setattr(Fit, "step", singular)
    assert rv.block_diagonalize(b, "similarity").sizes == (4,)


def test_rectangular_blocks_that_add_up_to_a_square_one():
    for seed in range(6):
        truth = plant(seed, ((1, 2), (3, 2), (3, 5)), noise=1e-4)
        assert error(rv.decompose(truth.operators), truth) < 1e-2


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_block_of_size_one_near_the_mean_of_the_others(kind):
    rng = np.random.default_rng(0)
    for _ in range(10):
        large, small = gaussian(rng, (5, 1))
        small = 0.03 * small + np.trace(large, axis1=1, axis2=2)[:, None, None] / 5
        assert sizes(hidden(rng, kind, [large, small], 1e-7)[0], kind) == (1, 5)


def test_real_couplings_above_the_noise_are_not_cut():
    rng = np.random.default_rng(0)
    for _ in range(5):
        weak = noisy(rng, gaussian(rng, (16,))[0] * np.kron(np.eye(2), np.ones((8, 8))), 0.08)
        assert sizes(
            hidden(rng, "orthogonal", [weak, normal(rng, 5, 9, 9)], 0.01)[0], "orthogonal"
        ) == (9, 16)


@pytest.mark.parametrize("kind", KINDS)
def test_ill_conditioning_is_no_structure(kind):
    rng = np.random.default_rng(0)
    for _ in range(3):
        b = conditioned(rng, 7, 100) @ normal(rng, 5, 7, 7) @ conditioned(rng, 7, 100)
        out = search(b, kind, check=False)
        assert len(out.sizes) == 1 or not out.ok


def test_a_block_a_little_above_heavy_noise_is_not_cut_into_zeros():
    rng = np.random.default_rng(0)
    for _ in range(6):
        weak, *strong = gaussian(rng)
        out = search(
            hidden(rng, "equivalence", [0.15 * weak, *strong], 0.05)[0], "equivalence", check=False
        )
        assert not out.ok or out.sizes[:, 0].tolist() == [2, 3, 4]
