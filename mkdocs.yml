site_name: gaussjax
theme:
  name: material
  font: false
nav:
  - index.md
  - concepts.md
  - structures.md
  - conditioning.md
  - chains.md
  - training.md
  - checkpoints.md
  - costs.md
  - numerics.md
  - devices.md
  - benchmarks.md
  - migrating.md
  - architecture.md
  - api.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
