#!/usr/bin/env bash
# old_processor.sh PROGRAM...: each says what an emulated old processor lacks, and exits with 2.
set -euo pipefail
command -v qemu-x86_64 >/dev/null || { echo "qemu-user is not installed"; exit 77; }

expect() {
  local status=0 said
  said=$(qemu-x86_64 -cpu "$2" "$1" --version 2>&1) || status=$?
  [[ $status == 2 && $said == *"x86-64-v3 processors, and this one lacks $3"* ]] && return
  echo "$1 on $2 exited with $status: $said"
  exit 1
}
for program in "$@"; do
  expect "$program" Nehalem 'avx avx2 fma'
  expect "$program" IvyBridge 'avx2 fma'
  expect "$program" Haswell,-bmi2 'bmi2.'
done
qemu-x86_64 -cpu Haswell "$1" --version 2>/dev/null | grep '^seamcheck [0-9]'
