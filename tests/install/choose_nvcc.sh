#!/usr/bin/env bash
# choose_nvcc.sh CMAKE: what cmake/Cuda.cmake makes of stand-ins for nvcc.
set -euo pipefail
cmake=$1
modules=$(cd "$(dirname "$0")/../../cmake" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CUDACXX

cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.22)
project(choice LANGUAGES NONE)
macro(enable_language)  # A stand-in compiles nothing.
endmacro()
macro(find_package)
endmacro()
set(SEAMCHECK_CUDA ON)
include("$modules/Cuda.cmake")
message(STATUS "CUDA is \${SEAMCHECK_CUDA}")
END

# expect RELEASE STATUS PATTERN [FLAG...]: for an nvcc that exits with STATUS when it compiles.
expect() {
  cat >nvcc <<END
#!/bin/sh
[ "\$1" != --version ] || exec echo "Cuda compilation tools, release $1, V$1.89"
[ $2 = 0 ] || echo "unsupported GNU version" >&2
exit $2
END
  chmod +x nvcc
  local said
  said=$(PATH=$scratch:$PATH "$cmake" -S . -B build "${@:4}" 2>&1 | xargs -d '\n')
  [[ $said =~ $3 ]] || { echo "CUDA $1: expected /$3/ in: $said"; exit 1; }
}

too_old='without the CUDA backend: .*nvcc is CUDA 11.8, and the kernels need 12.0.*CUDA is OFF'
expect 11.8 0 "$too_old"
CUDACXX=$scratch/nvcc expect 11.8 0 "$too_old"
expect 12.0 1 'without the CUDA backend: .*unsupported GNU version.*CUDA is OFF'
# In the same folder, so a refusal must not have been kept.
expect 13.0 0 'architectures 80-real;90 -- CUDA is ON'
expect 12.6 0 'architectures 80-real;90 -- CUDA is ON' -DSEAMCHECK_ALL_CARDS=ON
expect 12.8 0 'architectures 80-real;90;100-real;120-real -- CUDA is ON' -DSEAMCHECK_ALL_CARDS=ON
expect 11.8 0 "$too_old" -DCMAKE_CUDA_COMPILER="$scratch/nvcc"
