site_name: pytest-leakage
site_description: A pytest gate for the fairness of embeddings, classifiers and matchers
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Getting started: index.md
      - Installing: install.md
      - Recipes: recipes.md
      - Choosing limits: limits.md
  - Use:
      - Gates and verdicts: gates.md
      - Accuracy and verification parity: parity.md
      - Identification parity: identification.md
      - Probe sets: probe-sets.md
      - Models: models.md
      - Reading the report: report.md
      - Inspecting errors: errors.md
      - Blocking merges: ci.md
      - Baselines: baseline.md
      - Remedies: remedies.md
      - Explanations: explanations.md
      - The cache and many workers: cache.md
      - Privacy: privacy.md
  - Evidence:
      - Method: method.md
      - Attackers: attackers.md
      - Results on real faces: results.md
      - Four recognisers: recognisers.md
      - Performance: performance.md
  - Look up:
      - Reference: reference.md
      - Architecture: architecture.md
