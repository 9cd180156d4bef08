site_name: otbatch
site_dir: build/site
theme: readthedocs
strict: true
exclude_docs: "*.py"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Jobs:
      - histograms.md
      - clouds.md
      - outliers.md
      - layers.md
      - matching.md
      - exact.md
      - barycenters.md
      - graphs.md
      - migrating.md
  - Running it:
      - statuses.md
      - transforms.md
      - gpu.md
      - distributed.md
      - deploying.md
  - reference.md
  - benchmarks.md
  - internals.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
