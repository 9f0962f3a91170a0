"""``cluster_subspaces`` with its defaults, beside the best of its peers' settings on each set."""

import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import numpy as np

import rvsd_jax as rv
from experiments.clustering.peers import PEERS
from experiments.clustering.tasks import HELD_OUT, Task, all_tasks
from experiments.problems import percent_misclassified


def timed(method: Callable, task: Task) -> tuple[float, float]:
    """The percentage misclassified, and the CPU seconds."""
    start = time.process_time()
    labels = np.asarray(method(task.points, task.count))
    return percent_misclassified(labels, task.labels), time.process_time() - start


def ours(points: np.ndarray, count: int) -> np.ndarray:
    """A refusal counts as one cluster."""
    found = rv.cluster_subspaces(points, count, check=False)
    return np.asarray(found.labels) * (int(found.status) == rv.Status.OK)


def table(tasks: list[Task]) -> None:
    print("| data | % misclassified | CPU s | best peer | its % | its CPU s |\n" + "|---" * 6 + "|")
    for family, group in groupby(sorted(tasks, key=lambda x: x.family), lambda x: x.family):
        members = list(group)
        if family.startswith("Hopkins155"):
            error, seconds = np.mean([timed(ours, task) for task in members], axis=0)
            print(f"| {family}: mean of {len(members)} | {error:.2f} | {seconds:.2f} | | | |")
            continue
        for task in members:
            error, seconds = timed(ours, task)
            runs = ((*timed(peer, task), name) for name in PEERS for peer in PEERS[name])
            best = "{2} | {0:.1f} | {1:.2f}".format(*min(runs))
            print(f"| {task.name} | {error:.1f} | {seconds:.2f} | {best} |", flush=True)


def main(data: Path | None) -> None:
    tasks = all_tasks(data)
    for title, held in (("set no constant", True), ("chose the constants", False)):
        print(f"\nSubspace clustering of data that {title}\n")
        table([task for task in tasks if (task.family in HELD_OUT) == held])
