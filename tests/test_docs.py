import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import rvsd_jax as rv
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.cli.arguments import parser
from rvsd_jax.sweep.config import read_config

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            # As a reader would run it; optax itself breaks the strict rules.
            standard_promotion(exec)(compile(code, page.name, "exec"), names)
        elif language == "toml":
            assert read_config(tomllib.loads(code)).grid
        for line in re.findall(r"^rvsd (.*)", code, re.MULTILINE):
            assert parser().parse_args(shlex.split(line, comments=True)).command
    for target in re.findall(r"\]\(([\w/.-]+\.(?:md|png))", text):
        assert (page.parent / target).exists(), target
    if page.stem.startswith("tutorial"):  # Its code draws the picture that it shows.
        assert (tmp_path / f"{page.stem}.png").stat().st_size > 10_000


def test_every_public_function_documents_its_arguments_its_result_and_an_example():
    lacking = {}
    for name in rv.__all__:
        if inspect.isclass(function := getattr(rv, name)):
            continue
        text, signature = inspect.getdoc(function), inspect.signature(function)
        heads = re.findall(r"^    \**(\w[\w, ]*):", text, re.MULTILINE)
        parts = [x for x in signature.parameters if x not in re.findall(r"\w+", " ".join(heads))]
        parts += ["Returns:"] * ("Returns:" not in text and signature.return_annotation is not None)
        parts += [">>>"] * (">>>" not in text)
        returned = re.findall(r"rvsd_jax[\w.]*\.(\w+)", str(signature.return_annotation))
        if parts := parts + [x for x in returned if x not in rv.__all__]:
            lacking[name] = parts
    assert lacking == {}
