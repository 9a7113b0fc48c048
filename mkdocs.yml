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
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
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
  - Tutorial:
      - index.md
  - How-to guides:
      - recipes.md
      - optax.md
      - pytorch.md
      - choosing.md
      - tuning.md
      - pretraining.md
      - finetuning.md
      - memory.md
      - sharding.md
      - mup.md
      - science.md
      - rl.md
      - writing.md
      - troubleshooting.md
  - Concepts:
      - concepts.md
      - wrappers.md
      - layouts.md
      - matrix.md
      - architecture.md
  - Reference:
      - fit.md
      - checkpoints.md
      - masks.md
      - schedules.md
      - utilities.md
      - benchmarks.md
      - race.md
  - API:
      - api/training.md
      - api/solving.md
      - api/tools.md
      - api/optimizers.md
      - api/matrix.md
      - api/wrappers.md
      - api/combinators.md
      - api/transforms.md
      - api/modules.md
      - api/bases.md
