# What a pull request does not wait for: tests that download gigabytes or take minutes, and coverage.
name: weekly

on:
  schedule:
    - cron: "43 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: weekly

jobs:
  slow-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room for CUDA environments
        # A runner is promised only 14 GB. These toolchains come with it, and no test uses them.
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Allow the namespaces in which Ray and small disks are tested
        run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
      # Each worker holds one test's CUDA environment at a time, so their number sets the peak.
      - run: .ci/run -m slow --numprocesses=2

  coverage:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Allow the namespaces in which Ray and small disks are tested
        run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          TEST_SESSION: coverage
