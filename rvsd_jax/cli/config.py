"""``rvsd config``."""

import argparse
import os
from importlib import resources

from rvsd_jax.files import atomic_write
from rvsd_jax.text import require_known


def run(args: argparse.Namespace) -> None:
    folder = resources.files("rvsd_jax.sweep") / "configs"
    texts = {x.name.removesuffix(".toml"): x.read_text("utf-8") for x in folder.iterdir()}
    if args.name is None:
        width = max(map(len, texts)) + 2
        for name, text in sorted(texts.items()):
            print(f"{name:{width}}{text.splitlines()[0].removeprefix('# ')}")
        return
    name = args.name.lower().removesuffix(".toml")
    require_known("config", [name], sorted(texts))
    if args.out is None:
        print(texts[name], end="")
    elif os.path.lexists(args.out):
        raise ValueError(f"{args.out} exists; choose another name")
    else:
        with atomic_write(args.out, replace=False) as file:
            file.write(texts[name].encode())
