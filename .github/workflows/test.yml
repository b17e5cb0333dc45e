name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-24.04
          - os: macos-15
            # A runner's GPU is virtual, and the tests' tolerances are the CPU's.
            cmake-args: -DGGML_METAL=OFF
            # These two need Linux's process list and a Chromium.
            tests: --ignore tests/cluster/test_on_ray.py --ignore tests/insight/test_page.py
          - os: windows-2025
            # The other tests stop servers with POSIX signals, or set Unix permissions.
            tests: tests/builds tests/cache tests/chat tests/engine tests/runtime tests/sampling tests/scheduler tests/store/test_identity.py
    env:
      CMAKE_ARGS: ${{ matrix.cmake-args }}
      TESTS: ${{ matrix.tests }}
    steps:
      - name: Keep line endings as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}-${{ hashFiles('tests/support/models.py') }}
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - if: runner.os == 'Linux'
        run: .ci/run
      - if: runner.os == 'Linux' && github.event_name == 'push'
        run: make test-all
      - if: runner.os != 'Linux'
        run: make test ARGS="$TESTS"
