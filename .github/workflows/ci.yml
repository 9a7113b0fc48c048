name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: tests }
          - { python: "3.13", sessions: tests }
          - { python: "3.11", sessions: lint typecheck docs package }
          - { python: "3.11", sessions: oldest clients loaders }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # `package` installs from the repository's history
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox uv
      - run: nox -s ${{ matrix.sessions }}
