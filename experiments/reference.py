"""Write docs/api.md from the docstrings: ``python -m experiments.reference``."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rvsd_jax as rv
from rvsd_jax import estimators

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(value)))).body[0]


def _signature(name: str, node: ast.FunctionDef) -> str:
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({ast.unparse(node.args).removeprefix('self').removeprefix(', ')})"


def _members(value: type) -> Iterator[str]:
    """A line for each public field and method, inherited ones first."""
    for owner in (x for x in value.__mro__[::-1] if x.__module__.startswith("rvsd_jax")):
        body = _definition(owner).body
        for node, after in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                plain = "property" in map(ast.unparse, node.decorator_list)
                name, text = (
                    node.name if plain else _signature(node.name, node),
                    ast.get_docstring(node),
                )
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node)
                text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else None
            else:
                continue
            if not name.startswith(("_", "tree_")):
                yield f"- `{name}`" + (f": {' '.join(text.split())}" if text else "")


def _section(name: str, value: Any) -> str:
    node = _definition(value)
    text = ast.get_docstring(node) or ""
    if isinstance(node, ast.ClassDef):
        maker = [x for x in node.body if getattr(x, "name", "") == "__init__"]
        name = _signature(name, maker[0]) if maker else name
        return f"### `{name}`\n\n{text}\n\n" + "".join(f"{line}\n" for line in _members(value))
    summary, _, rest = text.partition("\n\n")
    return (
        f"### `{name}`\n\n{summary}\n\n```text\n"
        + f"{_signature(name, node)}\n\n{rest}".strip()
        + "\n```\n"
    )


def render() -> str:
    parts = [
        "# API reference\n\nGenerated from the docstrings by `python -m experiments.reference`.\n"
    ]
    for module in (rv, estimators):
        parts.append(f"## {module.__name__}\n")
        names = sorted(module.__all__, key=lambda name: (name[0].isupper(), name))
        parts += [_section(name, getattr(module, name)) for name in names]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
