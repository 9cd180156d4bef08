name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt --editable '.[test]' ott-jax
      - run: python -m otbatch.compile
      - run: pytest -n auto --dist worksteal -m slow
      - run: pytest -n auto --dist worksteal -m "" tests/properties --problems 2000
      - run: pytest tests/docs  # with the block on OTT

  # If this passes on a release above the bound in pyproject.toml, raise the bound.
  newest-numba:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install --constraint constraints.txt --editable '.[test]'
      - run: pip install --upgrade --pre numba
      - run: python -m otbatch.compile
      - run: pytest -n auto --dist worksteal
