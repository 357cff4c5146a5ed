# The test suite on real kqueue kernels.
name: kqueue

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  RUST_BACKTRACE: "1"

jobs:
  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal
      # The default of 256 descriptors is too few for tests that run in parallel.
      - run: ulimit -n 4096 && cargo +stable test --locked --all-features --no-fail-fast

  freebsd:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: vmactions/freebsd-vm@v1
        with:
          envs: RUST_BACKTRACE
          usesh: true
          copyback: false
          prepare: pkg install -y rust
          run: cargo test --locked --all-features --no-fail-fast

  netbsd:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: vmactions/netbsd-vm@v1
        with:
          envs: RUST_BACKTRACE
          usesh: true
          copyback: false
          prepare: /usr/sbin/pkg_add rust
          run: ulimit -n 1024 && cargo test --locked --all-features --no-fail-fast

  openbsd:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: vmactions/openbsd-vm@v1
        with:
          envs: RUST_BACKTRACE
          usesh: true
          copyback: false
          prepare: pkg_add rust
          run: ulimit -n 1024 && cargo test --locked --all-features --no-fail-fast
