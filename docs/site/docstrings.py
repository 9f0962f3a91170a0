"""A Griffe extension that writes the docstrings' cross-references and doctests as Markdown."""

import re
from typing import Any

import griffe


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            link = r'<autoref identifier="rvsd_jax._api.\1" optional>`\1`</autoref>'
            text = re.sub(r":(?:class|func|meth|mod):`([\w.]+)`", link, obj.docstring.value)
            obj.docstring.value = re.sub(r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", text)
