name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # A cached build may meet another CPU than the one that it was made on.
  CMAKE_ARGS: -DGGML_NATIVE=OFF -DGGML_METAL=OFF

jobs:
  test:
    name: Test on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          enable-cache: true
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/llamakv-dev
          key: models-${{ runner.os }}-${{ hashFiles('uv.lock') }}
      - name: Lint, types, layers and every test
        if: runner.os == 'Linux'
        run: .ci/run
      # The other tests need a Unix terminal, Valkey, fork() or Linux's build tools.
      - name: The tests that need no more than Python
        if: runner.os != 'Linux'
        run: >-
          uv run --locked --group dev pytest
          tests/test_portability.py tests/test_formats.py tests/output tests/prompt tests/worker
          tests/cache/test_pool.py tests/cache/test_policies.py tests/models/test_fit.py
          tests/api/test_generation.py tests/api/test_reuse.py tests/api/test_reply.py
          tests/api/test_conversation.py tests/api/test_embedding.py
      - name: Ask the real model
        run: |
          uv run --locked llamakv doctor HuggingFaceTB/SmolLM2-135M-Instruct
          uv run --locked llamakv ask HuggingFaceTB/SmolLM2-135M-Instruct "Name a colour." --max-tokens 20

  package:
    if: github.event_name == 'workflow_dispatch'  # It compiles the kernels three times.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          enable-cache: true
      - run: .ci/package
      - run: docker build --tag llamakv . && docker run --rm llamakv doctor

  preset:
    name: Preset ${{ matrix.preset }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, preset: cpu-portable }
          - { os: macos-latest, preset: metal }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          enable-cache: true
      - run: uv run --locked --group build cmake --workflow --preset ${{ matrix.preset }}
      - run: uv run --locked llamakv doctor | tee /dev/stderr | grep share/llamakv
