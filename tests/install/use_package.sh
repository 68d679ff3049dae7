#!/usr/bin/env bash
# use_package.sh BUILD: installs as the tarball would, moves the result, and uses it from outside.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for component in runtime development libraries; do
  cmake --install "$1" --prefix "$scratch/first" --component $component >/dev/null
done
cd "$scratch"
prefix="$scratch/moved prefix"
mv first "$prefix"

for library in libhdf5 libfmt libgomp; do
  ldd "$prefix/bin/seamcheck" | grep "$library" | grep -v "$prefix" && {
    echo "$library does not come from the package"
    exit 1
  }
done
test -f "$prefix/share/seamcheck/golden/MANIFEST"

for example in plugin conformance; do
  cmake -S "$prefix/share/seamcheck/examples/$example" -B $example -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
  cmake --build $example
done
"$prefix/bin/seamcheck" run --backend plugin/libexample_roll.so \
  --case 'roll format=thd lens=7,11 padded=8,12 cp=2'
conformance/conformance | tee log
grep -q 'OK \] Mine.conv1d_thd' log
grep -q 'SKIPPED \] Mine.conv1d_bshd' log

# A required case that the backend declines fails its test, and the report says how to repeat it.
status=0
conformance/conformance --gtest_filter='Mine.*' --case 'conv1d format=thd lens=4 cp=2' >log || status=$?
test $status = 1
grep -q "repeat: .*conformance '--gtest_filter=Mine.\*' --case 'conv1d " log
