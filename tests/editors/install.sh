#!/usr/bin/env bash
# Installs what the editor tests need on Debian, and skips whatever is there already.
# code-server (VS Code in a browser) goes into $TORCH_DAP_TOOLS, or else into .tools/.
set -euo pipefail

project=$(cd "$(dirname "$0")/../.." && pwd)
tools=${TORCH_DAP_TOOLS:-$project/.tools}
# The tests find their way by this version's markup.
code_server=code-server=4.114

missing=()
for package in chromium fonts-dejavu-core elpa-dap-mode; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
command -v emacs >/dev/null || missing+=(emacs-nox)
command -v npm >/dev/null || missing+=(npm)
if ((${#missing[@]})); then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi

if [[ ! -f $tools/code-server/share/code-server/out/node/entry.js ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "install.sh: code-server comes from conda-forge, and micromamba is not on PATH; see https://mamba.readthedocs.io" >&2
        exit 2
    fi
    micromamba create --yes --quiet --prefix "$tools/code-server" --override-channels --channel conda-forge "$code_server"
fi

cd "$project/vscode_extension"
# The copy marks a finished install, and shows when the lock file has changed since.
if ! cmp -s package-lock.json node_modules/.installed-lock.json; then
    npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
    cp package-lock.json node_modules/.installed-lock.json
fi
