#!/usr/bin/env bash
# bash run.sh          set up, then run the demo
# bash run.sh test     set up, then run every check
# bash run.sh book     set up, then build the book in _docs (needs Quarto)
# bash run.sh ARGS     set up, then run `retina ARGS`
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
version=$(<"$root/.python-version")

wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" - <<<"$root $version" | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python$version}
    if [[ $("$python" -V 2>/dev/null) != "Python $version."* ]]; then
        echo "retina_lib needs Python $version, which $python is not. Name one in PYTHON, or use environment.yml." >&2
        exit 1
    fi
    echo "Installing into $venv (about 7 GB, a few minutes) ..." >&2
    # An environment that another version of Python made cannot be brought up to date.
    [ -d "$venv/lib/python$version" ] || "$python" -m venv --clear --without-pip "$venv"
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install -q --no-compile -c "$root/constraints.txt" -e "$root[dev]"
    # pip would compile on one core, and much that we never import. It ignores failures too.
    "$venv/bin/python" -W ignore -m compileall -qq -j0 -x '/site-packages/.*/tests/' "$venv/lib" || true
    echo "$wanted" >"$venv/installed"
fi
export PATH=$venv/bin:$PATH

case ${1-} in
"") exec retina demo ;;
--data | --out | --device) exec retina demo "$@" ;;
test) exec bash "$root/tests/run_all.sh" ;;
book) exec python "$root/book/build.py" ;;
*) exec retina "$@" ;;
esac
