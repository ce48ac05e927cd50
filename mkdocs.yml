site_name: mpc-service
site_description: Train a model across organisations on secret shares, without pooling their data
use_directory_urls: false  # So that the built site can be read from a folder.

# The pages load nothing from other hosts. A `repo_url`, web fonts or Mermaid diagrams would each make them do so.
theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: blue}
  features: [content.code.copy, navigation.footer, navigation.sections]
extra:
  generator: false
extra_css: [site.css]

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - Getting started:
      - install.md
      - tutorial-analyst.md
      - tutorial-owner.md
      - concepts.md
  - For analysts:
      - jobs.md
      - formulas.md
      - regression.md
      - weights-and-sites.md
      - imputation.md
      - validation.md
      - statistics.md
      - studies.md
      - report.md
      - linkage.md
      - models.md
      - scoring.md
      - encoders.md
      - language.md
      - python.md
      - r.md
      - console.md
      - service.md
  - For data owners:
      - data.md
      - approval.md
      - data-protection.md
      - contributors.md
  - Privacy and security:
      - topologies.md
      - attestation.md
      - threat-model.md
      - privacy.md
      - disclosure.md
      - leaks.md
      - Reporting a vulnerability: SECURITY.md
  - For operators:
      - pilot.md
      - operation.md
      - scale.md
      - containers.md
      - CHANGELOG.md
  - Reference:
      - commands.md
      - api.md
      - benchmark.md
      - glossary.md
      - references.md
      - Licence: LICENSE.md
  - For developers:
      - CONTRIBUTING.md
      - architecture.md
      - walkthrough.md
      - add-a-model.md
