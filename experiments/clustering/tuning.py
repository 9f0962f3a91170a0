"""Cross-validation of the constants that choose a partition, leaving out one family at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any
from unittest import mock

import numpy as np

from experiments.clustering.tasks import HELD_OUT, Task
from experiments.problems import percent_misclassified
from rvsd_jax.applications.clustering import constants, flats, graphs, selection

ONE_AT_A_TIME = {
    "WIDTH": (3, 4, 6),
    "LINKS": (3, 4, 6),
    "NEIGHBOURS": (6, 10, 16),
    "FINALISTS": (8, 15, 30),
    "STEPS": (2, 4, 6),
    "FREEDOM": (2, 4, 12),
}
WEIGHTS = {"NEIGHBOUR_WEIGHT": (5.0, 10.0, 20.0, 40.0), "LIKELIHOOD_WEIGHT": (0.3, 0.6, 1.2, 2.4)}


def settings() -> list[dict[str, float]]:
    """Changes to the shipped constants, of which the first is none."""
    changes = [{name: value} for name, values in ONE_AT_A_TIME.items() for value in values]
    changes += [dict(zip(WEIGHTS, pair, strict=True)) for pair in product(*WEIGHTS.values())]
    return [{}] + [x for x in changes if any(getattr(constants, k) != v for k, v in x.items())]


@contextmanager
def remembering() -> Iterator[None]:
    """For one task, compute each stage once for each value of the constants that it reads."""
    held: dict[Any, Any] = {}
    cuts = graphs.cuts

    def once(function: Callable, key: Callable) -> Callable:
        def call(*args: Any) -> Any:
            if (name := (function, key(*args))) not in held:
                held[name] = function(*args)
            return held[name]

        return call

    def identity(view: graphs.View) -> bytes | None:
        return None if view.rows is None else view.rows[:3].tobytes()

    def new_cuts(views: list, partitions: list[np.ndarray], count: int) -> np.ndarray:
        keys = [
            (len(views), constants.WIDTH, constants.NEIGHBOURS, x.tobytes()) for x in partitions
        ]
        if new := {key: x for key, x in zip(keys, partitions, strict=True) if key not in held}:
            held.update(zip(new, cuts(views, list(new.values()), count), strict=True))
        return np.array([held[key] for key in keys])

    stages = (
        (graphs, "views", lambda *_: (constants.WIDTH, constants.LINKS, constants.NEIGHBOURS)),
        (selection, "graph_starts", lambda view, *_: (identity(view), constants.LINKS)),
        (flats, "fit", lambda y, labels: (y.shape, labels.tobytes(), constants.FREEDOM)),
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs, "cuts", new_cuts))
        for module, name, key in stages:
            stack.enter_context(mock.patch.object(module, name, once(getattr(module, name), key)))
        yield


def errors(task: Task) -> list[float]:
    """The percentage misclassified under each setting, from the graphs' starts."""
    sample, found = graphs.Sample.of(task.points), []
    with remembering():
        for change in settings():
            with mock.patch.dict(vars(constants), change):
                choice = selection.choose(sample, task.count, None, [], np.random.default_rng(0))
            found.append(percent_misclassified(choice.fit.labels, task.labels))
    return found


def report(families: list[str], table: np.ndarray) -> None:
    """``table`` has a row of errors for each task. Each family counts equally."""
    names = list(dict.fromkeys(families))
    means = np.array([table[np.array(families) == name].mean(axis=0) for name in names])
    loss = np.log1p(means)  # So that families with small errors count too.
    print("| left out | chosen on the rest | its % misclassified | shipped |\n|---|---|---|---|")
    for k, name in enumerate(names):
        best = int(np.delete(loss, k, axis=0).mean(axis=0).argmin())
        chosen = settings()[best] or "shipped"
        print(f"| {name} | {chosen} | {means[k, best]:.2f} | {means[k, 0]:.2f} |")
    print("\n| change | geometric mean of 1 + % |\n|---|---|")
    for k in np.argsort(loss.mean(axis=0), kind="stable"):
        print(f"| {settings()[k] or 'shipped'} | {np.exp(loss[:, k].mean()):.2f} |")


def main(tasks: list[Task]) -> None:
    tasks = [task for task in tasks if task.family not in HELD_OUT]
    report([task.family for task in tasks], np.array([errors(task) for task in tasks]))
