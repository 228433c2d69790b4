# Save as .github/workflows/leakage.yml
name: leakage

on:
  pull_request:
  push:
    branches: [main] # fills the cache that pull requests start from

permissions:
  contents: read

jobs:
  leakage:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - run: pip install -r requirements.txt

      # The cache holds vectors, and a pull request from a fork can read a public repository's.
      - if: github.event.repository.private
        id: cache
        uses: actions/cache/restore@v6
        with:
          path: |
            .leakage_cache
            ~/.cache/huggingface/hub
          key: leakage-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: leakage-

      - run: pytest --junitxml=junit.xml

      # Saved separately, since actions/cache saves nothing after a red gate.
      - if: always() && steps.cache.outcome == 'success'
        uses: actions/cache/save@v6
        with:
          path: |
            .leakage_cache
            ~/.cache/huggingface/hub
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: leakage-report
          path: leakage-report
