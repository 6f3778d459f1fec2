#!/usr/bin/env bash
# Every check, in an environment that is already active. `bash run.sh test` calls this.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
step() { echo "== $1 (at $SECONDS s)"; }

step "notebooks are clean, and retina_lib is their export"
mkdir "$scratch/copy"
cp -R nbs pyproject.toml "$scratch/copy"
(cd "$scratch/copy" && nbdev-clean && nbdev-export)
diff -r -x __pycache__ -x .ipynb_checkpoints nbs "$scratch/copy/nbs" &&
    diff -r -x __pycache__ -x assets retina_lib "$scratch/copy/retina_lib" ||
    { echo "Run nbdev-clean and nbdev-export, and delete modules that have no notebook." >&2 && exit 1; }

step ruff
ruff check
ruff format --check

# The processes below each get one thread, so that they do not fight over the cores.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 RETINA_CACHE=$scratch/cache HF_HUB_OFFLINE=1
status=0

# Notebooks share a process, so their order is kept fixed.
(mypy && nbdev-test --n-workers 0) >"$scratch/log" 2>&1 &
beside=$!

step "doctests, tests, and every experiment at smoke"
pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal --durations 5 || status=1

step "mypy and the notebooks' own checks, which ran meanwhile"
wait "$beside" || status=1
cat "$scratch/log"
[ "$status" = 0 ] && step "all passed"
