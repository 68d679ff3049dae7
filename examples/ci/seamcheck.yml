# Conformance and the performance gate, for GitHub Actions. Copy it to .github/workflows/.
#
# A pull request's benchmarks run in turn with those of its base. Each push to main adds its timings
# to the branch perf-history, which also holds accepted.txt. The runner needs a GPU and the packages
# that scripts/setup lists. Make the branch once:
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
    timeout-minutes: 120
    env:
      BENCH: bin/seamcheck_bench --backend=cuda --benchmark_repetitions=20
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

      - uses: actions/checkout@v4
        if: github.event_name == 'pull_request'
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base

      # To accept a slowdown in pull request 12, add `pr-12 BENCHMARK # why` to accepted.txt.
      - name: Gate
        if: github.event_name == 'pull_request'
        env:
          PULL_REQUEST: ${{ github.event.pull_request.number }}
        run: |
          (cd base && cmake --preset default && cmake --build build --target seamcheck_bench)
          build/bin/seamcheck perf ab "base/build/$BENCH" "build/$BENCH" --seconds 3600 \
            --history perf-history --commit "pr-$PULL_REQUEST" --markdown "$GITHUB_STEP_SUMMARY"

      - name: Benchmarks
        if: github.event_name == 'push'
        run: sh -c "build/$BENCH --benchmark_out=out/results.json"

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

      # Finds small slowdowns that have added up. Exit code 2 means that the history cannot tell yet.
      - name: Creep
        if: github.event_name == 'push'
        run: |
          status=0
          build/bin/seamcheck perf compare perf-history out/results.json --commit "$GITHUB_SHA" \
            --markdown "$GITHUB_STEP_SUMMARY" || status=$?
          if [ "$status" != 2 ]; then exit "$status"; fi
          echo "::warning::The history cannot tell whether this commit is slower."

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: seamcheck
          path: out/
