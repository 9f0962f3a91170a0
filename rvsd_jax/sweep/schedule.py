"""Turning a grid into compiled, sharded steps, and their output into rows."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.sweep.config import Config
from rvsd_jax.sweep.fingerprint import fingerprint
from rvsd_jax.sweep.trial import Study

_ACCELERATOR_FACTOR = 16
_KEPT_TRACES = 32  # Each takes about 10 MB. Later shapes are traced again when their turn comes.


class Shape:
    """The trials that share one compilation: one value of each static parameter.

    Its instances are numbered by the traced parameters and then by trial. Each instance gives a
    row for every noise level.
    """

    def __init__(
        self,
        study: Study,
        config: Config,
        grid: Mapping[str, list[Any]],
        static: dict[str, Any],
        chunk: int | None,
    ) -> None:
        self.study, self.config, self.static = study, config, static
        self.traced = {name: np.array(grid[name]) for name in grid if name not in static}
        self.levels = self.traced.pop("noise", None)
        self.counts = (*map(len, self.traced.values()), config.trials)
        self.instances = math.prod(self.counts)
        self.width = 1 if self.levels is None else len(self.levels)
        self.row_count = self.instances * self.width
        self.mesh = Mesh(np.array(jax.devices()), ("trials",))
        share = -(-self.instances // self.mesh.size)
        most = min(chunk or self._usual_chunk(), share)
        self.chunk = -(-share // -(-share // most)) * self.mesh.size
        require_memory(2000 * self.chunk * self.width, float, "one chunk", "lower the chunk")
        self.program: Any = self._trace()
        self.columns = {name: x.dtype for name, x in self.program.out_info.items()}
        # Of one trial, so that it depends on neither the chunk nor the devices.
        level = {} if self.levels is None else {"noise": self.levels[0]}
        own = study.has_own_functions
        self.fingerprint = fingerprint(self._one, level, np.int32(0)) if own else None

    def _trace(self) -> Any:
        spec = PartitionSpec("trials")
        step = jax.shard_map(
            self._step, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        gathered = NamedSharding(self.mesh, PartitionSpec()) if jax.process_count() > 1 else None
        return jax.jit(step, out_shardings=gathered).trace(self.inputs(range(1)))

    def lower(self) -> Any:
        """The step, ready to compile. JAX frees the compiled code once the trace is let go."""
        program, self.program = self.program or self._trace(), None
        return program.lower()

    def _usual_chunk(self) -> int:
        # A model that makes its own measurements does not show its size, so it goes cautiously.
        rows = 16
        if self.study.makes_instances:
            own = {name: value for name, value in self.static.items() if name in self.study.own}
            made = jax.eval_shape(lambda key: self.study.model(key, **own), jax.random.key(0))
            rows = cpu.SWEEP_CHUNK_ENTRIES // made.operators.size
        factor = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR
        return max(1, factor * min(cpu.SWEEP_CHUNK_ROWS, rows) // self.width)

    def _locate(self, numbers: Any, xp: Any) -> tuple[Any, dict[str, Any]]:
        *places, trial = xp.unravel_index(numbers, self.counts)
        pairs = zip(self.traced.items(), places, strict=True)
        return trial, {name: xp.asarray(values)[place] for (name, values), place in pairs}

    def _one(self, level: dict[str, Array], number: Array) -> dict[str, Any]:
        trial, traced = self._locate(number, jnp)
        return self.study.trial(self.config.seed, trial, self.static | traced | level).values

    def _step(self, numbers: Array) -> dict[str, Array]:
        # With the levels outermost, neighbours in the batch need about as many iterations.
        over_instances = jax.vmap(self._one, (None, 0))
        if self.width == 1:
            level = {} if self.levels is None else {"noise": jnp.asarray(self.levels[0])}
            return jax.tree.map(lambda x: lax.expand_dims(x, (1,)), over_instances(level, numbers))
        return jax.vmap(over_instances, (0, None), 1)({"noise": jnp.asarray(self.levels)}, numbers)

    def inputs(self, numbers: range) -> Array:
        """Up to a chunk of instance numbers, dealt out in turn and padded with the last."""
        padded = np.minimum(numbers.start + numbers.step * np.arange(self.chunk), numbers[-1])
        dealt = padded.astype(np.int32).reshape(-1, self.mesh.size).T.ravel()
        sharding = NamedSharding(self.mesh, PartitionSpec("trials"))
        return jax.make_array_from_callback(dealt.shape, sharding, dealt.__getitem__)

    def rows(self, numbers: range, output: Mapping[str, Array]) -> dict[str, np.ndarray]:
        """The table's columns for one step, without the padding."""
        instances = np.arange(numbers.start, numbers.stop, numbers.step)
        trial, traced = self._locate(instances.repeat(self.width), np)
        if self.levels is not None:
            traced["noise"] = np.tile(self.levels, len(numbers))
        fixed = {"model": self.study.name, "seed": self.config.seed, **self.static}
        columns = {name: np.full(len(trial), value) for name, value in fixed.items()}
        for name, values in output.items():
            dealt = np.asarray(values).reshape(self.mesh.size, -1, self.width)
            columns[name] = dealt.swapaxes(0, 1).ravel()[: len(trial)]
        return columns | traced | {"trial": trial}


def make_shapes(
    study: Study, config: Config, grid: Mapping[str, list[Any]], chunk: int | None
) -> list[Shape]:
    """Trace every shape, so that an impossible one is refused before any work starts."""
    names = [name for name, default in study.defaults.items() if not isinstance(default, float)]
    shapes = []
    for values in product(*(grid[name] for name in names)):
        static = dict(zip(names, values, strict=True))
        try:
            shapes.append(Shape(study, config, grid, static, chunk))
        except ValueError as error:
            chosen = ", ".join(f"{x} = {static[x]}" for x in static if x in config.grid)
            raise ValueError(f"with {chosen or 'the defaults'}: {error}") from None
        if len(shapes) > _KEPT_TRACES:
            shapes[-1].program = None
            if len(shapes) % _KEPT_TRACES == 0:
                jax.clear_caches()
    return shapes
