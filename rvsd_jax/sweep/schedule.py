"""Turning a grid into compiled, sharded steps, and their output into rows."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rvsd_jax.backend import cpu
from rvsd_jax.backend.compiling import quick_options
from rvsd_jax.core.plan import MOST_STARTS
from rvsd_jax.linalg.batching import use_lanes
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.sweep.config import Config
from rvsd_jax.sweep.fingerprint import fingerprint
from rvsd_jax.sweep.layout import Layout
from rvsd_jax.sweep.trial import Study

_ACCELERATOR_FACTOR = 16
_KEPT_TRACES = 32  # Each takes about 10 MB. Later shapes are traced again when their turn comes.
_SPLIT, _SHARED = PartitionSpec("trials"), PartitionSpec()

Values = dict[str, Any]


class Shape:
    """The trials that share one program: one value of each static parameter.

    Its instances are numbered by the traced parameters and then by trial. Each instance gives a
    row for every noise level. Their values are inputs of the program, which so serves any grid.
    """

    def __init__(
        self, study: Study, seed: int, layout: Layout, static: Values, chunk: int | None
    ) -> None:
        self.study, self.seed, self.layout, self.static = study, seed, layout, static
        self.name = json.dumps(static)
        self.counts = (*(len(layout.grid[name]) for name in layout.traced), layout.trials)
        self.mesh = Mesh(np.array(jax.devices()), ("trials",))
        entries = study.outline(static).operators.size if study.makes_instances else None
        work = math.prod(self.counts) * layout.width * (entries or math.inf)
        self._lanes = work >= cpu.BRIEF_SWEEP_ENTRIES
        # Lanes serve only the first start, but optimised code serves the restarts too.
        work *= MOST_STARTS if static.get("method") == "refined" else 1
        self.compiler_options = quick_options(optimized=work >= cpu.BRIEF_SWEEP_ENTRIES)
        self._most_instances, self._most_rows = chunk, self._usual_rows(entries)
        whole = self.chunk(math.prod(self.counts), layout.width), layout.width
        require_memory(2000 * math.prod(whole), float, "one chunk", "lower the chunk")
        self.traces = {whole: self._trace(*whole)}
        self.columns = {name: x.dtype for name, x in self.traces[whole].out_info.items()}
        self.fingerprint = None
        if study.has_own_functions(static):
            # Of one trial, so that it depends on neither the grid, the chunk nor the devices.
            given = self._levels(np.zeros((), int)), self._instances(np.zeros((), int))
            self.fingerprint = fingerprint(self._one, *given)
        self._alone = jax.jit(lambda point: self._one({}, point))
        self._outputs: dict[tuple[float, ...], bytes] = {}

    def witness(self, grid: Mapping[str, list[float]]) -> str:
        """A digest of the outputs of trial 0 at each of these values of the traced parameters.

        It sees what a callback to Python does. Each trial runs alone, so that its rounding does not
        depend on a batch, and the digest repeats bit for bit.
        """
        digest = hashlib.sha256()
        for values in product(*grid.values()):
            if values not in self._outputs:
                point = dict(zip(grid, map(np.array, values), strict=True))
                found = self._alone(point | {"trial": np.int32(0)})
                self._outputs[values] = b"".join(np.asarray(x).tobytes() for x in found.values())
            digest.update(self._outputs[values])
        return digest.hexdigest()

    def _usual_rows(self, entries: int | None) -> int:
        # A model that makes its own measurements does not show its size, so it goes cautiously.
        few = cpu.FEWEST_LANES - 1
        rows = min(cpu.SWEEP_CHUNK_ROWS, cpu.SWEEP_CHUNK_ENTRIES // entries) if entries else few
        return rows if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR * rows

    def chunk(self, instances: int, width: int) -> int:
        """The instances in one step, on all devices together, such that the steps come out even."""
        share = -(-instances // self.mesh.size)
        most = min(self._most_instances or max(1, self._most_rows // width), share)
        return -(-share // -(-share // most)) * self.mesh.size

    def _trace(self, chunk: int, width: int) -> Any:
        step = jax.shard_map(
            self._step,
            mesh=self.mesh,
            in_specs=(_SHARED, _SPLIT),
            out_specs=_SPLIT,
            check_vma=False,
        )
        gathered = NamedSharding(self.mesh, _SHARED) if jax.process_count() > 1 else None
        inputs = self.inputs(np.zeros(1, int), np.arange(width), chunk)
        with use_lanes(self._lanes):
            return jax.jit(step, out_shardings=gathered).trace(*inputs)

    def lower(self, chunk: int, width: int) -> Any:
        """A function that compiles a step. JAX frees the code once the trace is let go."""
        trace, self.traces = self.traces.get((chunk, width)) or self._trace(chunk, width), {}
        return partial(trace.lower().compile, self.compiler_options)

    def _levels(self, places: np.ndarray) -> Values:
        return {"noise": np.array(self.layout.levels)[places]} if self.layout.levels else {}

    def _instances(self, numbers: np.ndarray) -> Values:
        *places, trial = np.unravel_index(numbers, self.counts)
        pairs = zip(self.layout.traced, places, strict=True)
        values = {name: np.array(self.layout.grid[name])[place] for name, place in pairs}
        return values | {"trial": trial.astype(np.int32)}

    def _one(self, level: Values, instance: Values) -> Values:
        return self.study.trial(self.seed, instance["trial"], self.static | instance | level).values

    def _step(self, levels: Values, instances: Values) -> Values:
        # With the levels outermost, neighbours in the batch need about as many iterations.
        over_instances = jax.vmap(self._one, (None, 0))
        if levels and len(levels["noise"]) > 1:
            return jax.vmap(over_instances, (0, None), 1)(levels, instances)
        values = over_instances(jax.tree.map(lambda x: x[0], levels), instances)
        return jax.tree.map(lambda x: lax.expand_dims(x, (1,)), values)

    def inputs(self, numbers: np.ndarray, levels: np.ndarray, chunk: int) -> list[Values]:
        """The noise levels, and up to a chunk of instances, dealt out in turn and padded."""

        def placed(values: np.ndarray, spec: PartitionSpec) -> Array:
            values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
            sharding = NamedSharding(self.mesh, spec)
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

        padded = numbers.take(np.arange(chunk), mode="clip")
        dealt = self._instances(padded.reshape(-1, self.mesh.size).T.ravel())
        return [
            {name: placed(x, spec) for name, x in values.items()}
            for values, spec in ((self._levels(levels), _SHARED), (dealt, _SPLIT))
        ]

    def rows(self, numbers: np.ndarray, levels: np.ndarray, output: Mapping[str, Array]) -> Values:
        """The table's columns for one step, without the padding."""
        count = len(numbers) * len(levels)
        fixed = {"model": self.study.name, "seed": self.seed, **self.static}
        columns = {name: np.full(count, value) for name, value in fixed.items()}
        for name, values in output.items():
            dealt = np.asarray(values).reshape(self.mesh.size, -1, len(levels))
            columns[name] = dealt.swapaxes(0, 1).ravel()[:count]
        columns |= self._instances(numbers.repeat(len(levels)))
        return columns | self._levels(np.tile(levels, len(numbers)))


def make_shapes(study: Study, config: Config, layout: Layout, chunk: int | None) -> list[Shape]:
    """Trace every shape, so that an impossible one is refused before any work starts."""
    shapes = []
    for values in product(*(layout.grid[name] for name in layout.static)):
        static = dict(zip(layout.static, values, strict=True))
        try:
            shapes.append(Shape(study, config.seed, layout, static, chunk))
        except ValueError as error:
            chosen = ", ".join(f"{x} = {static[x]}" for x in static if x in config.grid)
            raise ValueError(f"with {chosen or 'the defaults'}: {error}") from None
        if len(shapes) > _KEPT_TRACES:
            shapes[-1].traces = {}
            if len(shapes) % _KEPT_TRACES == 0:
                jax.clear_caches()
    return shapes
