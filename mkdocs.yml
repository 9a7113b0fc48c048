site_name: eqopt
site_description: Optimizers for Equinox
exclude_docs: "*.py"
hooks: [docs/maths.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/signatures.py]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            line_length: 80

nav:
  - Getting started:
      - index.md
      - concepts.md
      - recipes.md
      - choosing.md
      - optax.md
      - pytorch.md
  - Guides:
      - pretraining.md
      - science.md
      - finetuning.md
      - rl.md
      - scanned.md
      - mup.md
      - writing.md
  - Reference:
      - fit.md
      - masks.md
      - schedules.md
      - wrappers.md
      - matrix.md
      - averaging.md
      - precision.md
      - watching.md
      - sharding.md
      - checkpoints.md
      - utilities.md
      - compat.md
  - About:
      - benchmarks.md
      - race.md
      - architecture.md
  - API:
      - api/optimizers.md
      - api/matrix.md
      - api/wrappers.md
      - api/combinators.md
      - api/transforms.md
      - api/tools.md
      - api/bases.md
      - api/modules.md
