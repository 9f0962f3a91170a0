"""A model with its metrics: what parameters it takes, and one trial as a pure function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.sweep.columns import in_format_1
from rvsd_jax.sweep.config import FORMAT
from rvsd_jax.sweep.fingerprint import traced_afresh
from rvsd_jax.sweep.measure import (
    APPLICATION_METRICS,
    METRICS,
    Application,
    Metric,
    Settings,
    Trial,
    measure,
    measure_application,
)
from rvsd_jax.sweep.models import MODELS
from rvsd_jax.sweep.names import is_reference, plain_name
from rvsd_jax.sweep.noise import Noise, NoiseKind, trial_keys
from rvsd_jax.sweep.own import load_function, modules_for
from rvsd_jax.text import require_known
from rvsd_jax.theory.models import Instance, check_levels

Model = Callable[..., Instance | Mapping[str, Any]]
Functions = dict[str, Callable[..., Any]]

IDENTIFIERS = ("model", "seed", "trial")
NAMED_FUNCTIONS = ("method", "noise_kind")
"""The parameters whose values may name a user's function."""
_DTYPES = ("float32", "float64", "complex64", "complex128")
_KINDS = {float: "numbers", int: "integers", str: "words", bool: "true or false"}
# For each kind of model, the parameters that it gains and the metrics that it offers.
_GAINS: dict[Any, tuple[dict[str, Any], Sequence[str]]] = {
    Instance: (Settings()._asdict(), list(METRICS)),
    Application: ({"method": "spectral"}, APPLICATION_METRICS),
}


def _own(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, which is named if it cannot be traced."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"{name} runs under jit and vmap, so write it in JAX, or wrap its NumPy code in "
                f"jax.pure_callback: {str(error).splitlines()[0]}"
            ) from error

    return traced_afresh(call)


def _named(kind: str, given: Mapping[str, Any] | None, taken: Sequence[str]) -> Functions:
    for name, function in (given or {}).items():
        if name in taken or not callable(function):
            raise ValueError(f"the {kind} {name!r} must be a function with a name of its own")
        if kind == "metric" or not is_reference(name):
            plain_name(f"a {kind}'s name", name)
    return {name: _own(f"the {kind} {name}", f) for name, f in (given or {}).items()}


def _floats(parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The parameters that are traced."""
    return {name: np.array(x) for name, x in parameters.items() if type(x) is float}


class Study:
    """A model, its built-in ``metrics``, and the user's own metrics, methods and noises.

    Any of them may be named as ``module:function``. ``version`` is the format of the config.
    """

    def __init__(
        self,
        model: str | Model,
        metrics: Sequence[str],
        custom: Mapping[str, Metric] | None = None,
        methods: Mapping[str, OwnMethod] | None = None,
        noises: Mapping[str, Noise] | None = None,
        version: int = FORMAT,
    ) -> None:
        self.metrics, self.version = [x for x in metrics if not is_reference(x)], version
        self.custom = _named("metric", custom, ())
        for reference in filter(is_reference, metrics):
            column = {reference.partition(":")[2]: load_function(reference)}
            self.custom |= _named("metric", column, list(self.custom))
        self.functions = {
            "method": _named("method", methods, get_args(Method)),
            "noise_kind": _named("noise", noises, get_args(NoiseKind)),
        }
        self.name = model if isinstance(model, str) else "custom"
        self.built_in = isinstance(model, str) and not is_reference(model)
        if self.built_in:
            require_known("model", [self.name], MODELS)
            self.model = MODELS[self.name]
        else:
            self.model = _own("the model", model if callable(model) else load_function(model))
        self.own = self._own_parameters()
        if self.built_in:
            returned = inspect.signature(self.model).return_annotation
        elif isinstance(outline := self.outline({}), Instance | Mapping):
            returned = type(outline)
        else:
            raise ValueError("a model must return an Instance or a dict of scalars")
        self.makes_instances = returned is Instance
        gained, self.offered = _GAINS.get(returned, ({}, ()))
        if not gained and (metrics or custom or methods or noises):
            raise ValueError(
                f"the {self.name} model makes its own measurements: remove the metrics and methods"
            )
        require_known("metric", self.metrics, METRICS)
        if absent := [x for x in self.metrics if x not in self.offered]:
            raise ValueError(f"the {self.name} model has no metric {absent[0]!r}")
        self.defaults = self.own | {x: gained[x] for x in gained if x not in self.own}
        self.functions = {x: known for x, known in self.functions.items() if x in gained}

    def _own_parameters(self) -> dict[str, Any]:
        parameters = list(inspect.signature(self.model).parameters.values())[1:]
        own = {plain_name("a parameter", x.name): x.default for x in parameters}
        if own.get("dtype") in _DTYPES:  # The default is single precision if x64 is off.
            own["dtype"] = jax.dtypes.canonicalize_dtype(own["dtype"]).name
        for name, default in own.items():
            if type(default) not in _KINDS or name in IDENTIFIERS:
                raise ValueError(
                    f"the model's parameter {name!r} needs a number or a word as its default, "
                    f"and a name other than {', '.join(IDENTIFIERS)}"
                )
        return own

    def outline(self, static: Mapping[str, Any]) -> Any:
        """The shapes of what the model returns, with defaults for the parameters not given."""
        given = {name: static.get(name, default) for name, default in self.own.items()}
        return jax.eval_shape(
            lambda key, x: self.model(key, **given | x), jax.random.key(0), _floats(given)
        )

    def complete(self, grid: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Every parameter's values, checked and with the defaults filled in."""
        require_known("parameter", grid, self.defaults)
        full = {}
        for name, default in self.defaults.items():
            kind, values = type(default), grid.get(name, [default])
            for x in values:
                if type(x) is not kind and ({kind, type(x)} != {float, int} or x != kind(x)):
                    hint = "; a range takes integer = true" * ((kind, type(x)) == (int, float))
                    raise ValueError(f"{name} must hold {_KINDS[kind]}, not {x!r}{hint}")
                if kind is float and (self.built_in or name not in self.own):
                    check_levels(**{name: x})
            full[name] = [kind(x) for x in values]
        require_known("dtype", full.get("dtype", ()), _DTYPES)
        if any(jax.dtypes.canonicalize_dtype(x) != x for x in full.get("dtype", ())):
            raise ValueError(
                'double precision is off: call jax.config.update("jax_enable_x64", True) first, '
                'or set dtype = "float32" in the grid'
            )
        for name, known in self.functions.items():
            named = [x for x in full[name] if is_reference(x) and x not in known]
            known |= _named(name, {x: load_function(x) for x in named}, ())
        return full

    def has_own_functions(self, parameters: Mapping[str, Any]) -> bool:
        """Whether a trial with these parameters runs any of the user's code."""
        named = any(parameters.get(name) in known for name, known in self.functions.items())
        return named or bool(self.custom) or not self.built_in

    def is_own_column(self, name: str) -> bool:
        """Whether the user's code decides what this column means."""
        return name in self.custom or not (self.built_in or self.makes_instances)

    def trial(self, seed: Any, number: Any, parameters: Mapping[str, Any]) -> Trial:
        """Trial ``number``. It draws the same random numbers at every point of the grid."""
        keys = trial_keys(seed, number)
        made = self.model(keys.model, **{name: parameters[name] for name in self.own})
        own: Any = {
            x: known.get(parameters[x], parameters[x]) for x, known in self.functions.items()
        }
        if isinstance(made, Instance):
            shared = (x for x in Settings._fields if x != "noise" or x not in self.own)
            settings = Settings(**{name: parameters[name] for name in shared} | own)
            trial = measure(made, settings, self.metrics, keys)
        elif isinstance(made, Application):
            metrics = [*self.metrics, *["own"] * bool(self.custom)]
            trial = measure_application(made, own["method"], metrics, keys)
        else:
            trial = Trial(dict(made), None, None, keys)
        renamed = self.version == 1 and (self.built_in or self.makes_instances)
        values = in_format_1(trial.values) if renamed else trial.values
        for name, metric in self.custom.items():
            if name in (*values, "gap"):
                raise ValueError(f"the metric {name!r} has the name of a built-in column")
            values[name] = metric(trial.instance, trial.result)
        for name, value in values.items():
            taken = plain_name("a column", name) in (*parameters, *IDENTIFIERS)
            if taken or jnp.shape(value) != () or jnp.iscomplexobj(value):
                raise ValueError(
                    f"the column {name!r} must be a real scalar with a name of its own"
                )
        return trial._replace(values=values)


@entry_point
def rebuild_trial(
    row: Mapping[str, Any],
    *,
    model: Model | None = None,
    metrics: Mapping[str, Metric] | None = None,
    methods: Mapping[str, OwnMethod] | None = None,
    noises: Mapping[str, Noise] | None = None,
) -> Trial:
    """Run the trial of one row of a sweep's table again.

    Args:
        row: A row of ``Sweep.trials``, by column. A model, method or noise that it names as
            ``module:function`` is imported.
        model, metrics, methods, noises: As they were given to :func:`run_sweep`.

    Returns:
        A :class:`Trial`: its ``values``, ``instance``, ``result`` and ``keys``.

    >>> import rvsd_jax as rv
    >>> row = {"model": "planted", "seed": 0, "trial": 7, "dims": "1,2", "method": "published"}
    >>> trial = rebuild_trial(row | {"noise": 1e-3})
    >>> out = rv.decompose(trial.instance.operators, 2, method="published", key=trial.keys.method)
    >>> bool(rv.match_blocks(out, trial.result).distances.max() < 1e-5)
    True
    """
    if model is None and row["model"] == "custom":
        raise ValueError("this row came from your own model: pass it as model=")
    with modules_for([row.get(name) for name in ("model", *NAMED_FUNCTIONS)], Path()):
        study = Study(model or row["model"], [], metrics, methods, noises)
        study.metrics = [metric for metric in study.offered if METRICS[metric] in row]
        grid = study.complete({x: [np.asarray(row[x]).item()] for x in study.defaults if x in row})
        parameters = {name: values[0] for name, values in grid.items()}
        seed, number = int(row["seed"]), int(row["trial"])
        trial = jax.jit(lambda x: study.trial(seed, number, parameters | x))(_floats(parameters))
    # A row of format 1 has some of the values under other names.
    older = {name: x for name, x in in_format_1(trial.values).items() if name in row}
    return trial._replace(values=older | trial.values)
