# The manual as a site. `make docs` builds it with Zensical.
site_name: symnet
site_description: Compute, solve, fit and discover formulas

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, content.code.copy, search.highlight]

exclude_docs: fence_examples.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/fence_examples.py]
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - Tutorial: tutorial.md
  - Guides:
      - Compute:
          - guides/compiling.md
          - guides/text.md
          - guides/physics.md
          - guides/derivatives.md
          - guides/native.md
          - guides/platforms.md
          - guides/inspection.md
          - guides/graphs.md
          - guides/storage.md
      - Solve:
          - guides/solvers.md
          - guides/ode.md
          - guides/stochastic.md
          - guides/roots.md
      - Fit:
          - guides/fitting.md
          - guides/fitting-errors.md
          - guides/fitting-priors.md
          - guides/fitting-groups.md
          - guides/fitting-experiments.md
          - guides/fitting-models.md
          - guides/fitting-equations.md
          - guides/fitting-plots.md
          - guides/uncertainty.md
      - Discover:
          - guides/discovery.md
          - guides/forms.md
          - guides/unknown-terms.md
          - guides/groups.md
          - guides/dynamics.md
          - guides/repair.md
          - guides/distill.md
      - Data and the command line:
          - guides/labelled-data.md
          - guides/data-files.md
          - guides/command-line.md
          - guides/fit-command.md
  - Examples:
      - examples/enzyme-kinetics.md
      - examples/reaction-kinetics.md
      - examples/rate-law.md
      - examples/drug-dosing.md
      - examples/spectrum.md
      - examples/real-table.md
      - examples/specimens.md
      - examples/torch-model.md
      - examples/outbreak.md
  - Reference:
      - reference/api.md
      - reference/compiling.md
      - reference/solving.md
      - reference/fitting.md
      - reference/discovery.md
      - reference/inspection.md
      - reference/functions.md
  - Internals:
      - internals/architecture.md
      - internals/search.md
      - internals/units.md
      - internals/accuracy.md
  - Evidence:
      - evidence/benchmarks.md
      - evidence/evaluation.md
      - evidence/native.md
      - evidence/accuracy.md
      - evidence/solvers.md
      - evidence/sums-and-integrals.md
      - evidence/fitting.md
      - evidence/discovery.md
      - evidence/real-tables.md
      - evidence/dynamics.md
      - evidence/forms.md
      - evidence/unknown-terms.md
      - evidence/groups.md
      - evidence/repair.md
      - evidence/distill.md
      - evidence/paper.md
