site_name: nca-gym
site_description: The Gymnasium suite for neural cellular automata
strict: true
use_directory_urls: false
theme:
  name: material
  font: false  # The manual makes no network request.
  palette:
    primary: teal
    accent: teal
  features:
    - content.code.copy
    - navigation.footer
    - search.highlight
extra_css:
  - assets/manual.css
extra:
  polyfills:
    - assets/iframe-worker.js  # Without a local copy, the offline plugin loads it from a CDN.
hooks:
  - tools/docs_hooks.py
markdown_extensions:
  - md_in_html
  - tables
  - toc:
      permalink: true
  - pymdownx.arithmatex:
      generic: true  # tools/docs_math.py converts the marked LaTeX to MathML.
  - pymdownx.highlight
  - pymdownx.superfences:
      relaxed_headers: true  # Accepts words after the language, as in "python skip".
plugins:
  - search:
      separator: '[\s\-_./(),=]+'  # Split identifiers, so that "fire rate" finds fire_rate.
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options:
              warnings: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Get started:
      - guides/installing.md
      - tutorial.md
      - gallery.md
  - Environments:  # tools/docs_hooks.py appends a page for each id.
      - All ids: envs/index.md
  - Choose a task:
      - guides/morphogenesis.md
      - guides/worlds.md
      - guides/mazes.md
      - guides/textures.md
      - guides/surgeon.md
      - guides/substrate.md
      - guides/brainca.md
  - Train an agent:
      - guides/training.md
      - guides/backpropagation.md
      - guides/env-reward.md
      - guides/evolution.md
      - guides/policies.md
      - guides/views.md
  - Evaluate and compare:
      - guides/evaluation.md
      - guides/blind-play.md
      - guides/leaderboards.md
      - guides/play.md
  - Save and share:
      - guides/agents.md
      - guides/importing.md
      - guides/exporting.md
  - Scale up:
      - guides/gpu.md
      - guides/sweeps.md
      - guides/limits.md
  - Extend the library:
      - guides/extending.md
      - guides/architecture.md
  - Results:
      - Leaderboards: results/leaderboards/index.md
      - results/morphogenesis.md
      - results/maze.md
      - results/texture.md
      - results/arc.md
      - results/env-reward.md
      - results/learning-methods.md
      - results/brainca.md
      - results/sb3-defaults.md
      - results/substrate.md
      - results/outside-agents.md
      - results/rl-zoo.md
      - results/exports.md
      - results/performance.md
  - Reference:
      - reference/envs.md
      - reference/policies.md
      - reference/training.md
  - glossary.md
