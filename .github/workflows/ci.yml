name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # A clean checkout is built once, so saving state for the next build only costs time.
  CARGO_INCREMENTAL: 0

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The lab needs Debian 12. Its guests are emulated, so it needs no KVM.
    container:
      image: rust:1.95-bookworm
      # The tests make network namespaces, mounts and TAPs.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          # The libraries are compared with an earlier release.
          fetch-depth: 0
          persist-credentials: false
      - name: Let root's git read the runner's checkout
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Keep the tools that are compiled
        uses: actions/cache@v4
        with:
          path: ~/.cache/ipoibd
          key: tools-${{ hashFiles('scripts/check-crates') }}
      - run: make test

  oldest-rust:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make oldest-rust
