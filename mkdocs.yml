site_name: fastctr
site_description: Fused kernels for the feature interactions of CTR and recommender models
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            merge_init_into_class: true
            docstring_section_style: list
            # A docstring may describe several arguments on one line.
            docstring_options: { warnings: false }

nav:
  - index.md
  - Getting started: [install.md, own-layers.md, daily.md]
  - Ops: [ops.md, accelerate.md, cuda.md]
  - Models: [models.md, matching-models.md, own-model.md, large-tables.md]
  - Training:
      - training.md
      - data.md
      - features.md
      - sequences.md
      - several-labels.md
      - daily-options.md
      - config.md
      - serving.md
      - matching.md
      - pcrec.md
  - Figures: [benchmarks.md, bench.md, accuracy.md, limits.md]
  - API reference: [api/fastctr.md, api/ops.md, api/nn.md, api/models.md, api/blocks.md, api/data.md, api/training.md]
  - Development:
      - architecture.md
      - development.md
      - extending.md
      - formats.md
      - glossary.md
      - cpu-kernels.md
      - cuda-kernels.md
      - cuda-checks.md
