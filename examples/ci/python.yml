# Conformance for a Python project, for GitHub Actions. Copy it to .github/workflows/.
#
# It needs no GPU. It expects your tests in tests/test_seams.py, with a line like this for each
# function under @seamcheck.implements:
#
#   test_roll = seamcheck.as_tests(my_roll, known="tests/seamcheck-known.txt")
#
# A line like this checks your whole model, packed, padded and decoded. It takes the arguments of
# seamcheck.check_model. Build the model small: a few layers are enough to show a wiring fault.
#
#   test_model = seamcheck.as_model_tests(build_my_model, known="tests/seamcheck-known.txt")
#
# That file lists your open bugs, so that CI stays green until a new one appears. A line whose cases
# all pass fails the run, so the list can only shrink. To write it:
#
#   seamcheck run --backend my_ops.py:my_roll --tier smoke \
#     --known tests/seamcheck-known.txt --update-known
name: seamcheck

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Set these two repository variables: OWNER/NAME of Seamcheck's source, and a commit of it.
      SEAMCHECK_REPOSITORY: ${{ vars.SEAMCHECK_REPOSITORY }}
      SEAMCHECK_COMMIT: ${{ vars.SEAMCHECK_COMMIT }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Fetch Seamcheck and its system packages
        run: |
          git clone "$GITHUB_SERVER_URL/${SEAMCHECK_REPOSITORY:?}" "$RUNNER_TEMP/seamcheck"
          git -C "$RUNNER_TEMP/seamcheck" checkout "${SEAMCHECK_COMMIT:?}"
          sudo "$RUNNER_TEMP/seamcheck/scripts/setup"

      # The wheel takes some minutes to compile, so it is kept between runs.
      - uses: actions/cache@v4
        id: wheel
        with:
          path: ${{ runner.temp }}/wheel
          key: seamcheck-ubuntu-24.04-python-3.12-${{ env.SEAMCHECK_COMMIT }}
      - name: Build the wheel
        if: steps.wheel.outputs.cache-hit != 'true'
        run: pip wheel --no-deps --wheel-dir "$RUNNER_TEMP/wheel" "$RUNNER_TEMP/seamcheck"

      - name: Install
        run: pip install "$RUNNER_TEMP"/wheel/*.whl torch transformers pytest .

      - name: Conformance
        run: pytest tests/test_seams.py --junitxml=out/junit.xml

      # The same check without a test file. Set the variable to a model's name on the hub, or to a
      # folder with its config.json. With --tiny, no weights are needed.
      - name: Model check
        if: vars.SEAMCHECK_MODEL != ''
        env:
          MODEL: ${{ vars.SEAMCHECK_MODEL }}
        run: seamcheck model "$MODEL" --tiny --html out/model.html

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: seamcheck
          path: out/
