name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: bash .ci/run

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.10"
      - run: pip install torch==2.6.0 numba==0.61.0 --editable '.[test]'
      - run: python -m otbatch.compile
      - run: pytest -n auto --dist worksteal

  # What depends on the system: the compiler, its cache, the threads and the processes.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install --constraint constraints.txt --editable ".[test]"
      - run: python -m otbatch.compile
      - run: >-
          pytest -n auto --dist worksteal
          tests/kernels tests/conformance/test_known_answers.py tests/test_process.py
