"""Certificates against planted blocks, and against a plain transcription of their theorem."""

import json
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag, null_space, orth, svdvals

import rvsd_jax as rv
from rvsd_jax.cli import decompose as cli
from rvsd_jax.theory import enclosure
from tests.truth import Truth, distance, kronecker_form, noisy, normal, plant, relative, slope

DIMS = ((2, 3), (3, 2), (1, 2))
norm = np.linalg.norm


def errors(truth, u, v):
    sides = [
        [distance(a, b) for a, b in zip(*x, strict=True)] for x in ((truth.u, u), (truth.v, v))
    ]
    return np.max(sides, axis=0)


def sylvester(left, right):
    """The matrix of (X, Y) ↦ (L_i X − Y R_i)_i."""
    rows, columns = np.eye(left.shape[1]), np.eye(right.shape[2])
    pairs = zip(left, right, strict=True)
    return np.vstack([np.hstack([np.kron(a, columns), -np.kron(rows, b.T)]) for a, b in pairs])


def transcription(b, u, v, size):
    """θ / θ₀ and the b_j of docs/certificates.md, for real square bases and the code's frame."""
    s, (u, v) = len(u), ([orth(x) for x in side] for side in (u, v))
    on_u, on_v = (np.repeat(range(s), [x.shape[1] for x in side]) for side in (u, v))
    inside, dual = on_v[:, None] == on_u, np.linalg.inv(np.hstack(v))
    blocks = inside * (dual @ b @ np.hstack(u))
    grams = np.sum(blocks.mT @ blocks, axis=0), np.sum(blocks @ blocks.mT, axis=0)
    right, left = (np.linalg.cholesky(len(g) * g / np.trace(g) + np.eye(len(g)) / 2) for g in grams)
    m, n = np.hstack(u) @ np.linalg.inv(right.T), np.hstack(v) @ left
    scales = [norm(np.linalg.inv(n)[on_v == j]) / norm(m[:, on_u == j]) for j in range(s)]
    m, n = m * np.sqrt(scales)[on_u], n * np.sqrt(scales)[on_v]

    m_dual, n_dual = np.linalg.inv(m), np.linalg.inv(n)
    c = n_dual @ b @ m
    f = norm(~inside * c) + norm(n_dual, 2) * norm(m, 2) * size
    theta = f / svdvals(kronecker_form(inside * c))[-s - 1]
    nu = min(np.bincount(on_u) + np.bincount(on_v))
    zeta = 0.9 / max(nu, 3)
    eta = zeta * (1 - zeta)
    load = theta * (2**0.5 + ((1 + 2 * eta) / (nu * eta)) ** 0.5)
    rho, bounds = 2 * theta / (1 + np.sqrt(1 - 2 * theta**2)), []
    for j in range(s):
        pi_u, pi_v = m[:, on_u == j] @ m_dual[on_u == j], n[:, on_v == j] @ n_dual[on_v == j]
        p, q = norm(pi_u, 2), norm(pi_v, 2)
        columns = u[j], (np.eye(len(m)) - pi_u) @ null_space(u[j].T)
        h = [[row @ b @ x for x in columns] for row in (v[j].T @ pi_v, null_space(v[j].T).T)]
        dif = svdvals(sylvester(h[1][1], h[0][0]))[-1]
        k1 = norm(m[:, on_u != j], 2) / svdvals(m[:, on_u == j])[-1]
        k2 = norm(n[:, on_v != j], 2) / svdvals(n[:, on_v == j])[-1]
        k3 = norm(n[:, on_v != j], 2) * norm(n_dual[on_v == j], 2)
        w = rho * np.hypot(k1, k3)
        for _ in range(13):
            r = min(w, (norm(h[1][0]) + size * (1 + w / 2) ** 2 + norm(h[0][1]) * w**2 / 4) / dif)
            w = min(w, np.hypot(p, q) * r)
        g = max(min(k1 * rho, p * r), min(k2 * rho, q * r))
        bounds.append(min(g, r / (1 - g)) if g < 1 else g)
    return load, np.array(bounds)


def blurred(seed, noise, kappa=10, off=0.0):
    """The truth, its operators with noise, and bases that are ``off`` from the true ones."""
    rng, truth = np.random.default_rng(seed), plant(seed, DIMS, kappa=kappa)
    bases = tuple([noisy(rng, x, off) for x in side] for side in (truth.u, truth.v))
    return truth, noisy(rng, truth.operators, noise), bases


@pytest.mark.parametrize(("seed", "kappa"), [(0, 1), (1, 10), (2, 10), (3, 100)])
def test_the_bound_and_the_largest_noise_are_the_documented_formulas(seed, kappa):
    truth, b, bases = blurred(seed, 1e-3 / kappa**2, kappa, off=1e-3 / kappa**2)
    most = float(rv.certify(b, bases, 0).max_noise)
    for noise in most * np.array([0.01, 0.5, 0.999]):
        found = rv.certify(b, bases, noise)
        load, bounds = transcription(b, *bases, norm(b) * noise / (1 - noise))
        assert found.applies and found.max_noise == most
        np.testing.assert_allclose(found.bound, bounds, rtol=1e-3)
    assert max(load, *bounds) == pytest.approx(1, abs=0.01)
    beyond = rv.certify(b, bases, 1.001 * most)
    assert not beyond.applies and np.isinf(beyond.bound).all()
    ahead = rv.a_priori_bound(truth.operators, (truth.u, truth.v), most / 4)
    _, bounds = transcription(*truth, norm(truth.operators) * most / 2)
    np.testing.assert_allclose(ahead.bound, bounds, rtol=1e-3)


def test_no_set_within_the_noise_escapes():
    rng, applied = np.random.default_rng(0), 0
    for seed in range(200):
        kappa = 10 ** rng.uniform(0, 2)
        noise, off = 10 ** rng.uniform([-4, -4], -1) / kappa**2
        truth, b, bases = blurred(seed, noise, kappa, off)
        found = rv.certify(b, bases, noise)
        assert np.all(errors(truth, *bases) <= found.bound)
        applied += bool(found.applies)
    assert applied > 150


def test_some_set_within_the_noise_nearly_attains_the_bound():
    """Turn one block the way that changes the operators least, and refit by least squares."""
    data = plant(0, DIMS, kappa=3)
    u, v = [orth(x) for x in data.u], [orth(x) for x in data.v]
    q, r = null_space(u[0].T), null_space(v[0].T)
    softest = np.linalg.svd(sylvester(r.T @ data.operators @ q, v[0].T @ data.operators @ u[0]))
    x, y = np.split(1e-4 * softest[2][-1], [q.shape[1] * 2])
    u[0], v[0] = u[0] + q @ x.reshape(-1, 2), v[0] + r @ y.reshape(-1, 3)
    inside = block_diag(*(np.ones(d[::-1]) for d in DIMS)).ravel() > 0
    span = orth(np.kron(np.hstack(v), np.linalg.inv(np.hstack(u)).T)[:, inside])
    other = (data.operators.reshape(5, -1) @ span @ span.T).reshape(data.operators.shape)
    bound = rv.certify(data.operators, (data.u, data.v), relative(data.operators, other)).bound
    assert bound[0] / 2 < errors(Truth(other, u, v), data.u, data.v)[0] <= bound[0]


def test_what_is_not_unique_or_not_there_is_not_certified():
    truth, b, (u, v) = blurred(0, 1e-6)
    finer = plant(0, ((1, 1), (1, 2), *DIMS[1:]))
    merged = tuple([np.hstack(x[:2]), *x[2:]] for x in (finer.u, finer.v))
    cases = [(finer.operators, merged), (normal(np.random.default_rng(0), *b.shape), (u, v))]
    cases += [
        (0 * b, (u, v)),
        (b, ([u[0], u[1], u[0][:, :1]], v)),
        (b, (u, [*v[:2], np.nan * v[2]])),
    ]
    for operators, bases in cases:
        found = rv.certify(operators, bases, 1e-9)
        assert not found.applies and found.max_noise == 0 and np.isinf(found.bound).all()
    assert 0 < rv.certify(truth.operators, (u, v), 0).bound.max() < 1e-9


def test_units_and_single_precision_cost_nothing():
    _, b, (u, v) = blurred(0, 1e-6)
    expected = rv.certify(b, (u, v), 1e-6).bound
    for scale in (1e-200, 1e200):
        columns = [x * np.geomspace(scale, 1 / scale, x.shape[1]) for x in u]
        found = rv.certify(scale * b, (columns, [x / scale for x in v]), 1e-6)
        np.testing.assert_allclose(found.bound, expected, rtol=1e-6)
    single = jax.tree.map(np.float32, (b, (u, v)))
    found, widened = rv.certify(*single, 1e-6), rv.certify(*jax.tree.map(np.float64, single), 1e-6)
    assert found.bound.dtype == found.max_noise.dtype == np.float32
    excess = np.float64(found.bound) / widened.bound, widened.max_noise / float(found.max_noise)
    assert np.all((np.append(*excess) > 1) & (np.append(*excess) < 1 + 1e-5))


def test_entries_that_may_be_flushed_to_zero_are_enclosed():
    entries = np.array([1e-36, 3e-39], np.float32)
    ball = jax.device_get(jax.jit(lambda x: enclosure.scaled(x, float))(entries))
    assert np.all(np.abs(ball.mid - np.float64(entries) / float(entries[0])) <= ball.radius)


def test_the_command_reports_the_certificate(rvsd, monkeypatch):
    truth, b, _ = blurred(0, 1e-5)
    np.save("b.npy", b)
    solve, solved = cli._decompose, []
    monkeypatch.setattr(cli, "_decompose", lambda *args: solved.append(solve(*args)) or solved[0])
    command = "decompose", "b.npy", "--dims", "2x3,3x2,1x2", "--method", "published", "--noise"
    status, out, _ = rvsd(*command, 1e-5, "--json", "--out", "out.npz")
    found, saved = json.loads(out)["certificate"], np.load("out.npz")
    u, v = np.split(saved["u_basis"], [2, 5], 1), np.split(saved["v_basis"], [3, 5], 1)
    assert status == 0 and found["applies"] and found["bound"] == saved["certified_bound"].tolist()
    assert np.all(errors(truth, u, v) < found["bound"]) and max(found["bound"]) < 0.1
    # Each run would compile the same decomposition again.
    monkeypatch.setattr(cli, "_decompose", lambda *_: solved[0])
    assert "Certified at noise 1e-05" in rvsd(*command, 1e-5)[1]
    assert "exceeds --noise" in rvsd(*command, 1e-9)[1]
    assert "No certificate at noise 0.1" in rvsd(*command, 0.1)[1]
    assert rvsd(*command, 2)[0] == rvsd(*command[:-1], "--domain-error", 0)[0] == 2


def test_wrong_arguments_are_named():
    truth = plant(0, DIMS)
    b, bases = truth.operators, (truth.u, truth.v)
    huge = np.ones((2, 1000, 1000)), (np.split(np.eye(1000), 2, 1),) * 2
    for arguments, message in [
        ((b, bases, -1e-3), "noise must be"),
        ((b, bases, [1e-3]), "noise must be"),
        ((b, truth.u, 1e-3), "pair"),
        ((b[:, 1:], bases, 1e-3), "the bases fit"),
        ((b, (truth.u[:2], truth.v[:2]), 1e-3), "give domain_error"),
        ((b, ([np.eye(6)], [np.eye(7)]), 1e-3), "at least 2"),
        ((*huge, 1e-3), "GiB"),
    ]:
        with pytest.raises(ValueError, match=message):
            rv.certify(*arguments)


def test_noisy_spaces_and_complex_blocks_of_traced_size_under_vmap_and_grad():
    rng, truth = np.random.default_rng(1), plant(1, ((1, 2), (2, 1)), kappa=3, dtype=complex)
    into, out_of = (orth(normal(rng, n, 3, dtype=complex)) for n in (5, 4))
    across = normal(rng, 5, 4, 5, dtype=complex) @ (np.eye(5) - into @ into.conj().T)
    b = noisy(rng, out_of @ truth.operators @ into.conj().T + across, 1e-6)
    domain, codomain = noisy(rng, into, 1e-3), noisy(rng, out_of, 1e-3)
    omegas = distance(domain, into), distance(codomain, out_of)
    u, v = [domain @ x for x in truth.u], [codomain @ x for x in truth.v]
    labels = np.array([0, 1, 1]), np.array([0, 0, 1])
    turn = [normal(rng, *x.shape, dtype=complex) for x in (b, domain)]

    def along(t, labels):
        bases = np.hstack(u) + t.astype(complex) * turn[1], labels[0], np.hstack(v), labels[1]
        given = rv.Blocks(*bases, 2, None)
        moved = b + t.astype(complex) * turn[0]
        found = rv.certify(moved, given, 1e-6, domain_error=omegas[0], codomain_error=omegas[1])
        return (jnp.append(found.bound, found.max_noise),) * 2

    run = jax.jit(jax.vmap(jax.jacrev(along, has_aux=True), (0, None)))
    slopes, values = (x[0] for x in run(np.zeros(1), labels))
    true = Truth(b, [into @ x for x in truth.u], [out_of @ x for x in truth.v])
    assert np.all((max(omegas) + 1e-3 < values[:2]) & (errors(true, u, v) < values[:2]))
    assert values[:2].max() < 0.1
    expected = slope(lambda t: run(t, labels)[1][0], np.zeros(1), 1.0)
    np.testing.assert_allclose(slopes, expected, rtol=1e-5)
    assert np.isinf(run(np.zeros(1), (labels[0], 0 * labels[1]))[1][0, :2]).all()


def test_enclosures_hold_the_exact_rational_answers():
    rng, rational = np.random.default_rng(0), np.vectorize(lambda x: Fraction(float(x)))
    a, b = normal(rng, 2, 2, 2).astype(np.float32)
    a[1] = a[0] + 0.01 * a[1]

    @jax.jit
    def enclose(a, b):
        both = enclosure.product(enclosure.exact(a), enclosure.exact(b))
        return both, enclosure.inverse(both), enclosure.eigenvalue_floor(a.T @ a), a.T @ a

    both, inverse, floor, gram = jax.device_get(enclose(a, b))
    (w, x), (y, z) = exact = rational(a) @ rational(b)
    for ball, true in (both, exact), (inverse, np.array([[z, -x], [-y, w]]) / (w * z - x * y)):
        assert np.all(abs(rational(ball.mid) - true) <= rational(ball.radius))
        assert np.all(ball.radius < 0.01 * np.abs(ball.mid).max())
    least = np.linalg.eigvalsh(gram.astype(float))[0]
    assert least - 1e-5 * np.trace(gram) < floor < least
