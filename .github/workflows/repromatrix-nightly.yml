# Written by `repromatrix init --ci github`, with the checksum bb8cdaa8.
# Each target runs on its own runner. No pull request starts this, so none reaches a GPU runner.
name: repromatrix-nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  INSTALL_FROM: "."
  MATRIX: "matrix.yaml"
  RUNS: "results/runs"
  RUN_ID: nightly-${{ github.run_id }}
  REPROMATRIX_RUN_COMMAND: ./noxw -s gpu_matrix --

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      targets: ${{ steps.plan.outputs.targets }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install repromatrix
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$INSTALL_FROM"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - id: plan
        name: List the CPU targets, and the GPU targets that name a runner
        shell: bash
        run: |
          targets=$(repromatrix plan -f "$MATRIX" --json | jq -c '[.targets[]
            | select(.gpu == null or .runner != [])
            | {name, runner: (if .runner == [] then ["ubuntu-24.04"] else .runner end)}]')
          echo "targets=$targets" >> "$GITHUB_OUTPUT"

  measure:
    name: measure ${{ matrix.target.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(needs.plan.outputs.targets) }}
    runs-on: ${{ matrix.target.runner }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install repromatrix
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$INSTALL_FROM"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Run this target's cells
        timeout-minutes: 240
        env:
          TARGET: ${{ matrix.target.name }}
        run: | # a cancellation signals only the step's own process
          exec repromatrix run -f "$MATRIX" --where "target=$TARGET" --require "$TARGET" --run-id "$RUN_ID"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: results-${{ matrix.target.name }}
          path: ${{ env.RUNS }}/${{ env.RUN_ID }}
          overwrite: true
          retention-days: 7

  publish:
    needs: plan # not `measure`, whose job GitHub keeps queued for a day if its runner is missing
    runs-on: ubuntu-24.04
    concurrency: repromatrix-publish
    permissions:
      actions: read # to see which targets have ended
      contents: write # to push the history
      pages: write # to deploy the page
      id-token: write # likewise
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    env:
      HISTORY: repromatrix-history
      TARGETS: ${{ needs.plan.outputs.targets }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install repromatrix
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$INSTALL_FROM"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/repromatrix/wheels
          key: wheels-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: wheels-
      - name: Write the page that says which build loads on which GPU
        continue-on-error: true # the table is published without it too
        timeout-minutes: 60
        run: |
          repromatrix check --format html > "$RUNNER_TEMP/check.html"
          install -D -t "$RUNNER_TEMP/site" "$RUNNER_TEMP/check.html"
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/repromatrix/wheels
          key: wheels-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Wait until every target has ended, or none has been running for 30 minutes
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          idle=0
          for _ in {1..270}; do # this job may take six hours in all
            states=$(gh api --paginate "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/jobs" \
              --jq '.jobs[] | select(.name | startswith("measure ")) | .status') || true
            if [ "$(grep -c completed <<< "$states")" = "$(jq length <<< "$TARGETS")" ]; then break; fi
            if grep -q in_progress <<< "$states"; then idle=0; elif ((++idle > 30)); then break; fi
            sleep 60
          done
      - name: Fetch the earlier nights
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh auth setup-git
          git init --quiet "$RUNS"
          git -C "$RUNS" remote add origin "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          branch=$(git -C "$RUNS" ls-remote origin "refs/heads/$HISTORY")
          if [ -n "$branch" ]; then git -C "$RUNS" pull --quiet origin "$HISTORY"; fi
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: results-*
          merge-multiple: true
          path: ${{ env.RUNS }}/${{ env.RUN_ID }}
      - id: report
        name: Merge the targets' results
        run: |
          mapfile -t required < <(jq -r '.[] | "--require=\(.name)"' <<< "$TARGETS")
          report() { repromatrix report -f "$MATRIX" --run "$RUN_ID" "${required[@]}" "$@"; }
          report --format html -o "$RUNNER_TEMP/site" || echo "is_red=true" >> "$GITHUB_OUTPUT"
          test -f "$RUNNER_TEMP/site/index.html" # with no results at all, the last page stays up
          report --format markdown | head -c 1000000 >> "$GITHUB_STEP_SUMMARY" || true
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          name: page-${{ github.run_attempt }}
          path: ${{ runner.temp }}/site
      - id: pages
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
        with:
          artifact_name: page-${{ github.run_attempt }}
      - name: Keep 30 nights, as the history branch's only commit
        if: ${{ !cancelled() && steps.report.outcome == 'success' }}
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          repromatrix clean -f "$MATRIX" --keep 30 --yes
          cd "$RUNS"
          find nightly-* -type f -size +10M -delete
          git checkout --quiet --orphan tonight
          git add --force nightly-*
          git -c user.name="github-actions[bot]" -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --quiet --all --message "$RUN_ID"
          git push --quiet --force-with-lease origin "HEAD:refs/heads/$HISTORY"
      - name: Turn the night red, since a cell was unexpected or did not run
        if: steps.report.outputs.is_red
        run: exit 1
