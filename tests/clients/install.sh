#!/bin/sh
# Installs the agent clients in the folder given, at the versions that docs/clients.md names.
set -eu
folder=$1
mkdir -p "$folder/node/bin"
PATH="$(cd "$folder" && pwd)/node/bin:$PATH"

if node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
    [ -e "$folder/node/bin/node" ] || ln -sf "$(node -p process.execPath)" "$folder/node/bin/node"
elif command -v micromamba >/dev/null; then
    rm -rf "$folder/node"
    micromamba create --quiet --yes --prefix "$folder/node" --channel conda-forge nodejs=22
    hash -r
else
    echo 'pi needs Node.js 22 or later: put it, or micromamba, on the PATH' >&2
    exit 1
fi

npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund --no-package-lock --save-exact \
    @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 \
    opencode-ai@1.19.5 @earendil-works/pi-coding-agent@1.10.0
