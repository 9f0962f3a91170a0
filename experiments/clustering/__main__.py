"""Cross-validate the constants of subspace clustering, or count its verdicts."""

import argparse
from pathlib import Path

import jax

from experiments.clustering import tuning, verdicts
from experiments.clustering.tasks import all_tasks

parser = argparse.ArgumentParser(prog="python -m experiments.clustering", description=__doc__)
parser.add_argument("study", choices=("tuning", "verdicts"))
parser.add_argument("--data", type=Path, help="a folder with faces/, motion/ and points/")
parser.add_argument("--trials", type=int, default=5, help="of each verdict (default 5)")
args = parser.parse_args()
jax.config.update("jax_enable_x64", True)
if args.study == "tuning":
    tuning.main(all_tasks(args.data))
else:
    verdicts.main(args.trials)
