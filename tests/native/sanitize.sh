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
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  "$python" - <<'PYTHON'
import glob, importlib.util, sys
import pytest, torch

spec = importlib.util.spec_from_file_location("trainer.native._core", *glob.glob("build/sanitize/_core*.so"))
sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)
import trainer.native
assert trainer.native.core is core
sys.exit(pytest.main(["-q", "--capture=sys", "--durations=10", "--ignore=tests/native/test_torchs_samples.py", "tests/native"]))
PYTHON
