#!/usr/bin/env bash
# Builds the portable kernels for 64-bit Arm and runs selftest.cpp on them.
# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p build
aarch64-linux-gnu-g++ -std=c++17 -O3 -fopenmp -ffp-contract=off -fno-math-errno -DTRAINER_ISA=portable -DTRAINER_BYTES=16 \
  -Itrainer/native/csrc trainer/native/csrc/{kernels,executor}.cpp trainer/native/csrc/operators/*.cpp \
  tests/native/selftest.cpp -o build/selftest-arm
qemu-aarch64 -L /usr/aarch64-linux-gnu build/selftest-arm
