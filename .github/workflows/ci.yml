name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test
      - run: make test-gpu DEVICE=cpu

  # The testbeds are built from Debian 12's packages, and need root, namespaces and control groups.
  services:
    if: vars.DEBIAN_RUNNER && github.event_name == 'push'
    runs-on: ${{ vars.DEBIAN_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/install
      - run: make test-services
      - run: make test-cluster
