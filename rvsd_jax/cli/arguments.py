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


def _named_file(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, not {text!r}")
    return name, Path(path)


def _add_input(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("input").add_argument
    add(
        "--variable",
        "--var",
        metavar="NAME[,NAME...]",
        help="what to read from a .npz or .mat file: an array, cell array or field, or several",
    )
    add(
        "--axis",
        type=int,
        choices=(0, 1, 2, -1),
        help="the axis that lists the operators (default: 2 in a .mat file, otherwise 0)",
    )


def _add_header(command: argparse.ArgumentParser) -> None:
    meaning = "in text, the line of the column names, or 0 for none (default: from the data)"
    command.add_argument("--header", type=int, metavar="LINE", help=meaning)


def _add_output(command: argparse.ArgumentParser, saved: str = "the bases (.npz or .mat)") -> None:
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the summary as JSON")
    add("--out", type=Path, metavar="FILE", help=f"save {saved}")
    add("--plot", type=Path, metavar="FILE", help="draw the result (.png, .svg or .pdf)")
    add("--force", action="store_true", help="replace output files that exist")


def _add_table(command: argparse.ArgumentParser, table: str) -> None:
    add = command.add_argument
    add(
        "file",
        type=Path,
        help="a row for each observation: .csv, .tsv, .txt, .parquet, .npy, .npz, .mat, .mtx[.gz]",
    )
    add("--variable", "--var", metavar="NAME", help="the array to read from a .npz or .mat file")
    add("--drop", metavar="NAME[,NAME...]", help="columns to leave out, such as an id or a label")
    _add_header(command)
    _add_output(command, f"everything (.npz or .mat), or {table} (.csv)")


def _add_rank(command: argparse.ArgumentParser, meaning: str, required: bool = False) -> None:
    command.add_argument("-k", "--rank", type=int, metavar="K", required=required, help=meaning)


def _add_pca(command: argparse.ArgumentParser) -> None:
    _add_table(command, "the scores")
    _add_rank(command, "the number of components (default: up to 10)")
    command.add_argument("--whiten", action="store_true", help="give the scores variance 1")
    modes = "auto", "covariance", "svd"
    command.add_argument("--mode", choices=modes, default="auto", help="default: %(default)s")


def _add_cur(command: argparse.ArgumentParser) -> None:
    _add_table(command, "the chosen columns")
    _add_rank(command, "how many rows and columns to take", required=True)
    methods = "pivot", "leverage", "norm"
    command.add_argument("--method", choices=methods, default="pivot", help="default: %(default)s")
    command.add_argument("--seed", type=_seed, default=0, help="of the sampling (default 0)")


def _add_cluster(command: argparse.ArgumentParser) -> None:
    _add_table(command, "the labels")
    add = command.add_argument
    add("-s", "--num-clusters", "--clusters", type=int, metavar="S", help="default: from the data")
    add("--dims", type=_integers, help="the subspaces' dimensions (default: from the data)")


def _add_mixture(command: argparse.ArgumentParser) -> None:
    _add_table(command, "the labels")
    add = command.add_argument
    add("-s", "--num-components", "--components", type=int, metavar="S", required=True)
    models = "auto", "spherical", "zero_mean", "low_rank"
    add("--model", choices=models, default="auto", help="default: %(default)s")


def _add_cp(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, help="a .npy, .npz or .mat file; NaN marks a missing entry")
    add("--variable", "--var", metavar="NAME", help="the array to read from a .npz or .mat file")
    _add_rank(command, "the number of terms (default: from the data)")
    add("--nonnegative", action="store_true", help="allow no negative entry in a factor")
    add("--symmetric", action="store_true", help="give every mode the same factor")
    _add_output(command, "the weights, factors and diagnostics (.npz or .mat)")


def _add_tol(command: argparse.ArgumentParser, more: str = "") -> None:
    text = "the relative size of the noise (default: read from the data)"
    command.add_argument("--tol", type=float, help=text + more)


def _add_decompose(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, help="a .npy, .npz or .mat file of operators")
    add(
        "-s", "--num-blocks", "--blocks", type=int, metavar="S", help="default: found from the data"
    )
    add("--dims", type=_dims, help="block sizes: 3,4 or, as dim U x dim V, 2x3,4x4")
    _add_tol(command, "; with -s or --dims, the share of the residual at which the fit stops")
    add("--add-identity", action="store_true", help="append the identity, so that V_j = U_j")
    add("--domain", metavar="NAME", help="the variable whose columns span U")
    add("--codomain", metavar="NAME", help="the variable whose columns span V")
    add("--noise", type=float, help="a bound on the relative noise: prove a bound on each block")
    for space, name in (("U", "domain"), ("V", "codomain")):
        text = f"with --noise, how far the true {space} can be from the blocks' span, as a sine"
        add(f"--{name}-error", type=float, metavar="SINE", help=text)
    add(
        "--method",
        choices=("published", "spectral", "refined"),
        default="refined",
        help="default: %(default)s",
    )
    add(
        "--solver",
        choices=("auto", "dense", "iterative", "element"),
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
    add(
        "files",
        type=Path,
        nargs="+",
        help="square matrices: .npy, .npz, .mat, .mtx[.gz], .parquet or text",
    )
    _add_header(command)
    kinds = "orthogonal", "similarity", "congruence"
    add("--kind", choices=kinds, default=kinds[0], help="default: %(default)s")
    add("--sizes", type=_integers, help="the block sizes, such as 3,4 (default: the finest)")
    _add_tol(command)
    add(
        "--quantum-number",
        type=_named_file,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an operator whose eigenvalues label and fix the basis; may be repeated",
    )
    add("--types", action="store_true", help="say if each class is real, complex or quaternion")
    add("--sparse", action="store_true", help="save the basis as a sparse matrix at any size")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar during a long search of sparse matrices (default: on a terminal)",
    )
    add("--seed", type=_seed, default=0, help="of the random elements (default 0)")
    _add_input(command)
    _add_output(command)


def _add_sweep(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("config", type=Path, help="a .toml file; `rvsd config` writes one to start from")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to extend")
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
        ("cluster", "group points that lie near subspaces", _add_cluster),
        ("cp", "write a tensor as a sum of outer products", _add_cp),
        ("mixture", "fit a mixture of Gaussians", _add_mixture),
        ("pca", "find the principal components of a table", _add_pca),
        ("cur", "pick the rows and columns that best rebuild a table", _add_cur),
        ("sweep", "run seeded trials over a grid, and tabulate and plot them", _add_sweep),
        ("plot", "redraw the figures of a sweep", _add_plot),
        ("config", "write out a sweep config to start from", _add_config),
    ):
        add_arguments(
            commands.add_parser(
                name, help=summary, description=summary[0].upper() + summary[1:] + "."
            )
        )
    return top
