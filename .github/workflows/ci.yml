name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        check: [lint, oldest, newest, sanitize, ptx, parity, packaging]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
      - run: .ci/run ${{ matrix.check }}

  arm:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # the emulated Python comes from Debian 12's packages
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run arm

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: ./run example --steps 100
      - run: ./run tests -m '' tests/cpu
