# Conformance and the performance gate, for GitHub Actions. Copy it to .github/workflows/.
#
# Each push to main adds its timings to the branch perf-history; each pull request is compared with
# the latest of them. The runner needs a GPU and the packages that scripts/setup lists. Make the
# branch once:
#
#   git switch --orphan perf-history && git commit --allow-empty -m "Start the history"
#   git push origin perf-history
name: seamcheck

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: write # for the history

jobs:
  check:
    # Code from a fork must not run on your own machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          ref: perf-history
          path: perf-history

      - name: Build
        run: |
          cmake --preset default
          cmake --build build

      # For your own kernels, name their plug-in: --backend path/to/plugin.so
      - name: Conformance
        run: >
          build/bin/seamcheck run --backend cuda --tier standard
          --json out/conformance.json --junit out/junit.xml --html out/conformance.html

      - name: Benchmarks
        run: >
          build/bin/seamcheck_bench --benchmark_filter=/cuda/ --benchmark_repetitions=20
          --benchmark_out=out/results.json

      # Exits with 2 until a push to main has stored a run from this hardware.
      - name: Gate
        if: github.event_name == 'pull_request'
        run: |
          status=0
          build/bin/seamcheck perf compare perf-history out/results.json \
            --markdown out/gate.md || status=$?
          if [ -f out/gate.md ]; then cat out/gate.md >> "$GITHUB_STEP_SUMMARY"; fi
          exit "$status"

      - name: History and dashboard
        if: github.event_name == 'push'
        run: |
          build/bin/seamcheck perf add out/results.json --commit "$GITHUB_SHA" \
            --conformance out/conformance.json
          cd perf-history
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          git add .
          git commit -m "Add the timings of $GITHUB_SHA"
          git pull --rebase origin perf-history
          git push origin HEAD:perf-history
          ../build/bin/seamcheck perf dashboard . --output ../out/dashboard.html

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: seamcheck
          path: out/
