site_name: pdd_stream
site_description: Make a table smaller, and find what is novel in new rows.
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [scripts/docstring_parameters.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc:
      permalink: true
nav:
  - Home: index.md
  - quick-start.md
  - Tasks:
      - tasks/smaller.md
      - tasks/incidents.md
      - tasks/live.md
      - tasks/alarms.md
      - tasks/dirty-data.md
      - tasks/large-files.md
      - tasks/embeddings.md
      - tasks/scikit-learn.md
      - tasks/nightly.md
      - tasks/wear.md
  - Explanation:
      - explanation/how-it-works.md
      - How fit judges a row: explanation/fit.md
      - explanation/time.md
      - How condense covers the rows: explanation/condense.md
      - explanation/threshold.md
      - explanation/other-detectors.md
      - explanation/glossary.md
  - Reference:
      - api/functions.md
      - api/classes.md
      - api/estimators.md
      - api/commands.md
      - reference/guarantees.md
      - reference/compatibility.md
      - reference/inputs.md
      - reference/formats.md
      - reference/text-files.md
      - reference/outputs.md
      - reference/model-format.md
      - reference/command-line.md
      - reference/nightly.md
      - reference/beyond-memory.md
      - reference/dask.md
      - reference/paper.md
  - Appendix:
      - benchmarks.md
      - quality.md
      - architecture.md
