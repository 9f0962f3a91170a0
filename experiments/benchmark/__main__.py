"""Run sections of the benchmark, and print Markdown tables."""

# ruff: noqa: E402
import os

# Some machines pin OpenBLAS to an old kernel, which slows the peers. It reads these as it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import argparse
from functools import partial
from pathlib import Path

import jax
import psutil

from experiments.benchmark import (
    applications,
    blocks,
    commands,
    core,
    growth,
    interfaces,
    joint,
    lowrank,
    sectors,
    speed,
    tensors,
)
from experiments.benchmark.timing import describe_machine
from experiments.clustering import scores
from rvsd_jax.text import require_known

parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
parser.add_argument(
    "--data",
    type=Path,
    help="a folder with blocks/, faces/, motion/, signals/, points/ and tensors/",
)
parser.add_argument(
    "--only", default="", help="in `interfaces`, the tasks whose name has this text"
)
parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
args = parser.parse_args()
sections = {
    "speed": speed.main,
    "single": core.single,
    "awkward": core.awkward,
    "gradients": core.gradients,
    "blocks": partial(blocks.main, args.data),
    "sectors": partial(sectors.main, args.data),
    "joint": partial(joint.main, args.data),
    "lowrank": partial(lowrank.main, args.data),
    "applications": applications.main,
    "tensors": partial(tensors.main, args.data),
    "clustering": partial(scores.main, args.data),
    "interfaces": partial(interfaces.main, args.only),
    "growth": growth.main,
    "commands": commands.startup,
    "sweeps": commands.sweeps,
}
require_known("section", args.sections, sections)
jax.config.update("jax_enable_x64", True)
if "speed" in (args.sections or sections):
    jax.config.update("jax_num_cpu_devices", psutil.cpu_count())
describe_machine()
for name in args.sections or sections:
    sections[name]()
    jax.clear_caches()
