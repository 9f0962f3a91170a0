"""The command line's grammar. It imports nothing heavy, so help is instant."""

import argparse
from pathlib import Path
from typing import NoReturn

from rvsd_jax import __version__
from rvsd_jax.text import parse_dims


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _dims(text: str) -> tuple[tuple[int, int], ...]:
    try:
        return parse_dims(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to 2^32 - 1, not {text!r}")
    return int(text)


def _add_input(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("input").add_argument
    add(
        "--variable",
        "--var",
        metavar="NAME[,NAME...]",
        help="the array or cell array to read from a .npz or .mat file, or several matrices",
    )
    add(
        "--axis",
        type=int,
        choices=(0, 1, 2, -1),
        help="the axis that lists the operators (default 0)",
    )


def _add_output(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the summary as JSON")
    add("--out", type=Path, metavar="FILE", help="save the bases and blocks (.npz or .mat)")
    add("--plot", type=Path, metavar="FILE", help="draw the block structure (.png, .svg or .pdf)")
    add("--force", action="store_true", help="replace output files that exist")


def _add_decompose(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, help="a .npy, .npz or .mat file of operators")
    add(
        "-s", "--num-blocks", "--blocks", type=int, metavar="S", help="default: found from the data"
    )
    add("--dims", type=_dims, help="block sizes: 3,4 or, as dim U x dim V, 2x3,4x4")
    add("--add-identity", action="store_true", help="append the identity, so that V_j = U_j")
    add("--domain", metavar="NAME", help="the variable whose columns span U")
    add("--codomain", metavar="NAME", help="the variable whose columns span V")
    add(
        "--method",
        choices=("published", "spectral", "refined"),
        default="refined",
        help="default: %(default)s",
    )
    add(
        "--solver",
        choices=("auto", "dense", "iterative"),
        default="auto",
        help="default: %(default)s",
    )
    add("--seed", type=_seed, default=0, help="of the random element (default 0)")
    _add_input(command)
    _add_output(command)


def _integers(text: str) -> tuple[int, ...]:
    if not all(x.strip().isdecimal() for x in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected integers like 3,4, not {text!r}")
    return tuple(map(int, text.split(",")))


def _add_blockdiag(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("files", type=Path, nargs="+", help="square matrices: .npy, .npz, .mat, .mtx or text")
    kinds = "orthogonal", "similarity", "congruence"
    add("--kind", choices=kinds, default=kinds[0], help="default: %(default)s")
    add("--sizes", type=_integers, help="the block sizes, such as 3,4 (default: the finest)")
    add("--tol", type=float, help="the relative size of the noise (default: read from the data)")
    add("--seed", type=_seed, default=0, help="of the random elements (default 0)")
    _add_input(command)
    _add_output(command)


def _add_sweep(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("config", type=Path, help="a .toml file; `rvsd config` writes one to start from")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to resume")
    add("--chunk", type=int, metavar="N", help="instances for each device in one step")
    add("--quiet", action="store_true", help="show no progress bar")
    add = command.add_argument_group("several hosts: run the same command on each").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=int, metavar="N", help="the number of processes")
    add("--process-id", type=int, metavar="K", help="this process, from 0 to N - 1")


def _add_plot(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=Path, help="the folder of a finished sweep")
    command.add_argument("--config", type=Path, help="draw this config's figures instead")


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument("name", nargs="?", help="leave out to list the configs")
    command.add_argument("--out", type=Path, metavar="FILE", help="a new file (default: print)")


def parser() -> argparse.ArgumentParser:
    """The parser. Each command's name is also that of the module that runs it."""
    top = _Parser(prog="rvsd", description="Find the blocks hidden in noisy matrices.")
    top.add_argument("--version", action="version", version=f"rvsd-jax {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("decompose", "find the blocks of the operators in a file", _add_decompose),
        ("blockdiag", "find one basis that makes square matrices block diagonal", _add_blockdiag),
        ("sweep", "run seeded trials over a grid, and tabulate and plot them", _add_sweep),
        ("plot", "redraw the figures of a sweep", _add_plot),
        ("config", "write out a sweep config to start from", _add_config),
    ):
        add_arguments(
            commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        )
    return top
