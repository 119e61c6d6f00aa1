name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow unshare -rm, which Ubuntu forbids by default and shm_exhausted needs
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          unshare -rm mount -t tmpfs tmpfs /dev/shm
      - name: Install the small CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --python .venv/bin/python --torch-backend cpu torch torchvision
      - name: Lint, and test the harness and every case
        run: .ci/run
