#!/usr/bin/env bash
# Install the package as users do, from a wheel and from a git URL, and run the demo outside the checkout.
# The wheel holds the working tree; the git URL gives the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# By way of the source distribution, so that a file missing from either one shows.
"$checkout/.venv/bin/python" -m build --quiet --outdir dist "$checkout"

for source in dist/*.whl "git+file://${checkout// /%20}"; do
    echo "Installing $source"
    "$checkout/.venv/bin/python" -m venv venv
    # Compiling all of TensorFlow would take longer than the demo.
    venv/bin/pip install --quiet --no-compile "$source"
    venv/bin/tapetrain demo --size 2MB --epochs 1 --output demo | tee log
    grep -q 'the native kernel, with' log
    test -s demo/model/000000001/saved_model.pb
    grep -q '"status": "completed"' demo/output/data/metrics.json
    rm -rf venv demo
done
echo "package: 2 passed, 0 failed"
