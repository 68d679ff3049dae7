#!/usr/bin/env bash
# use_package.sh BUILD: installs as the tarball would, moves the result, and uses it from outside.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for component in runtime development tarball; do
  cmake --install "$1" --prefix "$scratch/first" --component $component >/dev/null
done
cd "$scratch"
prefix="$scratch/moved prefix"
mv first "$prefix"

if ldd "$prefix"/bin/* "$prefix"/libexec/* "$prefix"/lib/*.so |
  grep -E '^\s(libhdf5|libfmt|libgomp)' | grep -vF "=> $prefix/"; then
  echo "those libraries do not come from the package"
  exit 1
fi
test -f "$prefix/share/seamcheck/golden/MANIFEST"

# The tarball has each program that runs a test with the label `cuda`.
ctest --test-dir "$1" -N -V -L '^cuda$' | grep 'Test command' | grep -oE '/bin/test_\w+' | sort -u >programs
while read -r program; do test -x "$prefix/libexec/${program##*/}"; done <programs

# Without a card, no part that needs one may pass, though its tests only skip.
status=0
CUDA_VISIBLE_DEVICES='' "$prefix/scripts/accept" accepted --only cuda-goldens standard-cuda >log || status=$?
cat log
test $status = 1
grep -q '^0 of 2 parts passed' log
grep -qE '^commit +\S+' log

status=0
"$prefix/bin/seamcheck" run --backend fault:roll-unpadded-offsets --op roll --tier smoke \
  --fail-fast --no-shrink >log || status=$?
test $status = 1

for example in plugin conformance; do
  cmake -S "$prefix/share/seamcheck/examples/$example" -B $example -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
  cmake --build $example
done
"$prefix/bin/seamcheck" run --backend plugin/libexample_roll.so \
  --case 'roll format=thd lens=7,11 padded=8,12 cp=2'
conformance/conformance | tee log
grep -q 'OK \] Mine.conv1d_thd' log
grep -q 'SKIPPED \] Mine.conv1d_bshd' log
grep -q 'conv1d: .*cp=2' log # It was never judged.

# Skips alone are no success, and one test looks for evidence by itself.
status=0
conformance/conformance --gtest_filter=Mine.conv1d_bshd:Mine.conv1d_sbhd >log || status=$?
test $status = 1
conformance/conformance --gtest_filter=Mine.has_evidence | grep 'OK \] Mine.has_evidence'

# A required case that the backend declines fails its test, and the report says how to repeat it.
status=0
conformance/conformance --gtest_filter='Mine.*' --case 'conv1d format=thd lens=4 cp=2' >log || status=$?
test $status = 1
grep -q "repeat: .*conformance '--gtest_filter=Mine.\*' --case 'conv1d " log
