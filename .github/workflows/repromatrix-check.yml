# Written by `repromatrix init --ci github`, with the checksum 946b2e52.
# It stays on GitHub's own runner, since a pull request may hold a stranger's code.
name: repromatrix-check

on: pull_request

permissions:
  contents: read

concurrency:
  group: repromatrix-${{ github.ref }}
  cancel-in-progress: true

env:
  INSTALL_FROM: "."
  MATRIX: "matrix.yaml"

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install repromatrix
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$INSTALL_FROM"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: repromatrix run -f "$MATRIX" --locked --run-id check
      - name: Show the table in the job's summary
        if: ${{ !cancelled() }}
        run: | # GitHub drops a summary of over 1 MiB
          repromatrix report -f "$MATRIX" --run check --format markdown |
            head -c 1000000 >> "$GITHUB_STEP_SUMMARY" || true
