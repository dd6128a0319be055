#!/usr/bin/env bash
# Runs the tests on other versions of Python and torch, in environments that micromamba makes from conda-forge.
#
#   tests/versions.sh [--prepare] [PYTHON:TORCH ...] [-- PYTEST ARGUMENTS]
#
#   tests/versions.sh                             the whole suite on the default pairs
#   tests/versions.sh 3.13:2.14 -- -m stepping    some tests on one pair
#   tests/versions.sh --prepare 3.12:2.9          only make the environment, and print its interpreter
#
# Environments are kept in $TORCH_DAP_TOOLS, or else in .tools/.
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
tools=${TORCH_DAP_TOOLS:-$project/.tools}
pairs=()
only_prepare=false

refuse() {
    echo "versions.sh: $1" >&2
    exit 2
}

while (($#)); do
    argument=$1
    shift
    if [[ $argument == -- ]]; then
        break
    elif [[ $argument == --prepare ]]; then
        only_prepare=true
    elif [[ $argument =~ ^3\.[0-9]+:[0-9]+\.[0-9]+$ ]]; then
        pairs+=("$argument")
    else
        refuse "expected PYTHON:TORCH, such as 3.12:2.9, not '$argument'; arguments for pytest go after --"
    fi
done
((${#pairs[@]})) || pairs=(3.11:2.13 3.12:2.9 3.13:2.14)
command -v micromamba >/dev/null || refuse "micromamba is not on PATH; see https://mamba.readthedocs.io"

prepare() {
    local prefix=$1 python=$2 torch=$3
    # The copy marks a finished environment, and shows when the dependencies have changed since.
    cmp -s "$project/pyproject.toml" "$prefix/pyproject.toml" && return
    if [[ ! -x $prefix/bin/python ]]; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            "python=$python" "pytorch-cpu=$torch" numpy pip
    fi
    # Held to the torch that is there, pip fails rather than fetch a CUDA build.
    "$prefix/bin/python" -c 'from importlib.metadata import version; print("torch===" + version("torch"))' \
        >"$prefix/constraints.txt"
    "$prefix/bin/python" -m pip install --quiet --constraint "$prefix/constraints.txt" --editable "$project[test]"
    cp "$project/pyproject.toml" "$prefix/pyproject.toml"
}

cd "$project"
results=()
status=0
for pair in "${pairs[@]}"; do
    prefix=$tools/python${pair%:*}-torch${pair#*:}
    prepare "$prefix" "${pair%:*}" "${pair#*:}" >&2
    if $only_prepare; then
        results+=("$prefix/bin/python")
        continue
    fi
    versions=$("$prefix/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__)')
    if PATH=$prefix/bin:$PATH "$prefix/bin/python" -m pytest "$@"; then
        results+=("passed: $versions")
    else
        results+=("FAILED: $versions")
        status=1
    fi
done
printf '%s\n' "${results[@]}"
exit $status
