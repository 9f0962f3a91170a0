"""A model with its metrics: what parameters it takes, and one trial as a pure function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.sweep.config import plain_name
from rvsd_jax.sweep.fingerprint import traced_afresh
from rvsd_jax.sweep.measure import METRICS, Metric, Settings, Trial, measure
from rvsd_jax.sweep.models import MODELS
from rvsd_jax.text import require_known
from rvsd_jax.theory.models import Instance, check_levels

Model = Callable[..., Instance | Mapping[str, Any]]
IDENTIFIERS = ("model", "seed", "trial")
_DTYPES = ("float32", "float64", "complex64", "complex128")
_KINDS = {float: "numbers", int: "integers", str: "words", bool: "true or false"}


class Study:
    """A named or user-written model, with built-in ``metrics``, ``custom`` ones and own methods."""

    def __init__(
        self,
        model: str | Model,
        metrics: Sequence[str],
        custom: Mapping[str, Metric] | None,
        methods: Mapping[str, OwnMethod] | None = None,
    ) -> None:
        require_known("metric", metrics, METRICS)
        self.metrics = metrics
        for name, method in (methods or {}).items():
            if name in get_args(Method) or not callable(method):
                raise ValueError(f"the method {name!r} must be a function with a name of its own")
        self.custom, self.methods = (
            {plain_name(f"a {kind}'s name", x): traced_afresh(f) for x, f in (given or {}).items()}
            for kind, given in (("metric", custom), ("method", methods))
        )
        self.has_own_functions = bool(custom or methods) or not isinstance(model, str)
        if isinstance(model, str):
            require_known("model", [model], MODELS)
            self.name, self.model = model, MODELS[model]
        else:
            self.name, self.model = "custom", traced_afresh(model)
        parameters = list(inspect.signature(self.model).parameters.values())[1:]
        self.own = {plain_name("a parameter", x.name): x.default for x in parameters}
        if self.own.get("dtype") in _DTYPES:  # The default is single precision if x64 is off.
            self.own["dtype"] = jax.dtypes.canonicalize_dtype(self.own["dtype"]).name
        for name, default in self.own.items():
            if type(default) not in _KINDS or name in IDENTIFIERS:
                raise ValueError(
                    f"the model's parameter {name!r} needs a number or a word as its default, "
                    f"and a name other than {', '.join(IDENTIFIERS)}"
                )
        if isinstance(model, str):
            self.makes_instances = inspect.signature(self.model).return_annotation is Instance
        else:
            returned = jax.eval_shape(lambda key: self.model(key, **self.own), jax.random.key(0))
            self.makes_instances = isinstance(returned, Instance)
            if not isinstance(returned, Instance | Mapping):
                raise ValueError("a model must return an Instance or a dict of scalars")
        if not self.makes_instances and (metrics or custom or methods):
            raise ValueError(
                f"the {self.name} model makes its own measurements: remove the metrics and methods"
            )
        self.defaults = self.own | {
            name: default
            for name, default in Settings()._asdict().items()
            if self.makes_instances and name not in self.own
        }

    def complete(self, grid: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Every parameter's values, checked and with the defaults filled in."""
        require_known("parameter", grid, self.defaults)
        full = {}
        for name, default in self.defaults.items():
            kind, values = type(default), grid.get(name, [default])
            for x in values:
                if type(x) is not kind and (kind, type(x)) != (float, int):
                    raise ValueError(f"{name} must hold {_KINDS[kind]}, not {x!r}")
                if kind is float and (self.name != "custom" or name not in self.own):
                    check_levels(**{name: x})
            full[name] = [kind(x) for x in values]
        require_known("dtype", full.get("dtype", ()), _DTYPES)
        if any(jax.dtypes.canonicalize_dtype(x) != x for x in full.get("dtype", ())):
            raise ValueError(
                'double precision is off: call jax.config.update("jax_enable_x64", True) first, '
                'or set dtype = "float32" in the grid'
            )
        return full

    def trial(self, seed: Any, number: Any, parameters: Mapping[str, Any]) -> Trial:
        """Trial ``number``. It draws the same random numbers at every point of the grid."""
        model_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
        made = self.model(model_key, **{name: parameters[name] for name in self.own})
        if isinstance(made, Instance):
            shared = (x for x in Settings._fields if x != "noise" or x not in self.own)
            settings = Settings(**{name: parameters[name] for name in shared})
            if settings.method in self.methods:
                settings = settings._replace(method=self.methods[settings.method])
            trial = measure(made, settings, self.metrics, self.custom, key)
        else:
            trial = Trial(dict(made))
        for name, value in trial.values.items():
            taken = plain_name("a column", name) in (*parameters, *IDENTIFIERS)
            if taken or jnp.shape(value) != () or jnp.iscomplexobj(value):
                raise ValueError(
                    f"the column {name!r} must be a real scalar with a name of its own"
                )
        return trial


@entry_point
def rebuild_trial(
    row: Mapping[str, Any],
    *,
    model: Model | None = None,
    metrics: Mapping[str, Metric] | None = None,
    methods: Mapping[str, OwnMethod] | None = None,
) -> Trial:
    """Run the trial of one row of a sweep's table again.

    Args:
        row: One item of ``sweep.trials.to_pylist()``.
        model, metrics, methods: Your own, if :func:`run_sweep` was given any.

    Returns:
        A :class:`Trial`, with the row's scalar ``values``, its ``instance`` and its ``result``.

    >>> def draw(key, shift=0.0):
    ...     return {"value": shift + jax.random.uniform(key)}
    >>> row = {"model": "custom", "seed": 0, "trial": 3, "shift": 10.0}
    >>> int(rebuild_trial(row, model=draw).values["value"])
    10
    """
    if model is None and row["model"] == "custom":
        raise ValueError("this row came from your own model: pass it as model=")
    marks = "bound", "cramer_rao", "estimate", "condition_number", "certified"
    named = [metric for metric, mark in zip(METRICS, marks, strict=True) if mark in row]
    study = Study(model or row["model"], named if "status" in row else [], metrics, methods)
    grid = study.complete({x: [np.asarray(row[x]).item()] for x in study.defaults if x in row})
    parameters = {name: values[0] for name, values in grid.items()}
    return jax.jit(lambda: study.trial(int(row["seed"]), int(row["trial"]), parameters))()
