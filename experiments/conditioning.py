"""Two studies with optax, each beside a random search with as many evaluations.

The first finds the worst perturbation of a given size. The second tunes the blocks, with the
subspaces held fixed, so that the decomposition is better conditioned.
"""

import jax
import jax.numpy as jnp
import optax

import rvsd_jax as rv


def attack(truth: rv.Instance, noise: float, steps: int) -> tuple[float, float]:
    clean, count = truth.clean, truth.num_blocks
    found = rv.worst_perturbation(clean, count, noise=noise, method="published", steps=steps // 2)

    def moved(key: jax.Array) -> jax.Array:
        change = jax.random.normal(key, clean.shape)
        change *= noise * jnp.linalg.norm(clean) / jnp.linalg.norm(change)
        out = rv.decompose(clean + change, count, method="published", check=False)
        return jnp.sqrt(rv.match_blocks(out, truth).squared.sum())

    random = jax.jit(jax.vmap(moved))(jax.random.split(jax.random.key(1), steps)).max()
    print(f"distance at noise {noise}: {found.distance:.3f} by ascent, {random:.3f} at random")
    return float(found.distance), float(random)


def tune(truth: rv.Instance, steps: int) -> tuple[float, float]:
    inside, rows = truth.v_labels[:, None] == truth.u_labels, jnp.linalg.inv(truth.u_basis)

    @jax.jit
    @jax.value_and_grad
    def condition(blocks: jax.Array) -> jax.Array:
        operators = truth.v_basis @ jnp.where(inside, blocks, 0) @ rows
        return jnp.log(rv.sensitivity(operators, dims=truth.dims, method="published").relative)

    start = jnp.linalg.solve(truth.v_basis, truth.clean @ truth.u_basis)
    start /= jnp.std(start)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps))
    blocks, state, before = start, optimizer.init(start), condition(start)[0]
    best, lowest = start, before
    for key in jax.random.split(jax.random.key(2), steps):
        value, gradient = condition(blocks)
        update, state = optimizer.update(gradient, state)
        blocks = optax.apply_updates(blocks, update)
        trial = best + 0.2 * jax.random.normal(key, start.shape)
        if (tried := condition(trial)[0]) < lowest:
            best, lowest = trial, tried
    before, value, lowest = (float(jnp.exp(x)) for x in (before, value, lowest))
    print(f"condition number {before:.1f}: {value:.1f} by Adam, {lowest:.1f} by random search")
    return value, lowest


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    instance = rv.planted(jax.random.key(0), (3, 3, 3), kappa=10)
    attack(instance, 3e-3, 100)
    tune(instance, 100)
