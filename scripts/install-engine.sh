#!/bin/sh
# install-engine.sh VENV llama-cpp-python==VERSION
# Installs the engine, unless it is there already and CMAKE_ARGS asks for nothing new.
set -eu
venv=$1 requirement=$2 wanted=${CMAKE_ARGS:-} record=$1/engine-cmake-args
built_with=$(cat "$record" 2>/dev/null || true)

if [ "${wanted:=$built_with}" = "$built_with" ]; then
    for installed in "$venv"/lib/python*/site-packages/llama_cpp_python-"${requirement#*==}".dist-info; do
        [ -d "$installed" ] && exit 0
    done
fi

# Leave out two libraries that keepwarm doesn't use: they are most of the compile time.
lean=$(mktemp)
trap 'rm -f "$lean"' EXIT
echo 'set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)' >"$lean"
export CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$lean $wanted"

echo "Compiling the llama.cpp engine${wanted:+ with $wanted}. This takes a few minutes, and happens once."
# pip's cache of built wheels doesn't know CMAKE_ARGS: it would give a CPU build to someone who asked for a GPU.
"$venv/bin/pip" install --quiet --no-deps ${wanted:+--no-cache-dir --force-reinstall} "$requirement"
printf '%s' "$wanted" >"$record"
