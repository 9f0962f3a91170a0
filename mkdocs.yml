site_name: rvsd-jax
site_description: Robust vector space decomposition in JAX
use_directory_urls: false  # So that site/index.html opens without a server.
exclude_docs: site/*.py
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Home: index.md
  - getting-started.md
  - Tutorials:
      - tutorial-matrices.md
      - tutorial-smoothed.md
      - tutorial-sensitivity.md
  - Manual:
      - methods.md
      - certificates.md
      - theory.md
      - claims.md
      - sensitivity.md
      - sweeps.md
      - sweep-columns.md
      - sweep-figures.md
      - gradients.md
      - applications.md
      - joint.md
      - sectors.md
      - low-rank.md
      - limits.md
      - benchmarks.md
  - Reference:
      - api.md
      - code-map.md
hooks: [docs/site/home.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # Several arguments may share one line.
            docstring_section_style: list
            filters: ["!^_", "!^tree_"]
            heading_level: 3
            members_order: alphabetical
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-chtml.js
