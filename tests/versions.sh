#!/usr/bin/env bash
# Runs the main tests on the built wheel, with the lowest or the newest versions that pyproject.toml allows.
# Usage: versions.sh lowest|newest [pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
which=$1
shift

uv=.venv/bin/uv
folder=build/versions/$which
mkdir -p "$folder"
resolution=$([ "$which" = lowest ] && echo lowest-direct || echo highest)
$uv venv -q --clear --python .venv/bin/python "$folder/venv"
python=$folder/venv/bin/python

# Our own dependencies are pinned first, so that a test tool cannot pull one of them to another version.
$uv pip compile -q --python "$python" --resolution "$resolution" --all-extras --no-deps --no-header --no-annotate \
    pyproject.toml > "$folder/pins.txt"
grep -v '^torch==' requirements-dev.txt > "$folder/tools.txt"
[ "$which" != lowest ] || echo 'sqlalchemy<2.1' >> "$folder/tools.txt"  # Old MLflow lacks this bound.
$uv pip install -q --python "$python" -r "$folder/pins.txt" -r "$folder/tools.txt" build/wheel/*.whl
xargs < "$folder/pins.txt"

# Old releases use what newer ones of their own dependencies have deprecated, which is not ours to mend.
lenient=(-W ignore::DeprecationWarning -W ignore::FutureWarning -W ignore::pytest.PytestRemovedIn10Warning)
[ "$which" = lowest ] || lenient=()
unset PYTHONDONTWRITEBYTECODE
tests=$PWD/tests
cd "$folder"  # so that no process imports the checkout in place of the wheel
exec venv/bin/pytest -q -n auto --maxprocesses 4 -m "not long or versions" "${lenient[@]}" "$@" "$tests"
