# It stays on GitHub's own runner, since a pull request may hold a stranger's code.
name: [[ name ]]-check

on: pull_request

permissions:
  contents: read

concurrency:
  group: [[ name ]]-${{ github.ref }}
  cancel-in-progress: true

env:
  INSTALL_FROM: [[ source | quoted ]]
  MATRIX: [[ matrix | quoted ]]

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
{% if python %}
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "[[ python ]]" # a stack that names no Python is locked for this one
{% endif %}
{% with builds = true %}{% include "install.yml" %}{% endwith %}
      - run: repromatrix run -f "$MATRIX" --locked --run-id check[[ " --simulate" if simulates else "" ]]
      - name: Show the table in the job's summary
        if: ${{ !cancelled() }}
        run: | # GitHub drops a summary of over 1 MiB
          repromatrix report -f "$MATRIX" --run check --format markdown |
            head -c 1000000 >> "$GITHUB_STEP_SUMMARY" || true
