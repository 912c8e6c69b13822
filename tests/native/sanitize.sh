#!/usr/bin/env bash
# Runs the kernel tests under AddressSanitizer and UBSan. The 512-bit kernels are built from AVX2
# instructions, so that all three widths are tested on any x86 processor with AVX2.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
cmake=$(dirname "$python")/cmake
"$cmake" -S . -B build/sanitize -DTRAINER_SANITIZE=ON -DTRAINER_EMULATE_AVX512=ON \
  -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
  -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" > /dev/null
"$cmake" --build build/sanitize --parallel 2
# Torch's own samples are left out, since torch takes most of their time.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 PYTHONPATH="$PWD/tests/native" \
  "$python" -m pytest -q -p sanitized_core -n auto --maxprocesses 4 --capture=sys \
  --ignore tests/native/test_torchs_samples.py tests/native "$@"
