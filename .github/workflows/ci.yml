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

  # check runs on a user's own torch. 2.1 is the oldest that it supports, and 2.11 has no hook on process groups.
  check-on-older-torch:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {torch: "2.1.0", python: "3.11"}
          - {torch: "2.11.0", python: "3.12"}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the small CPU build of torch beside ddprepro
        run: |
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --python .venv/bin/python --torch-backend cpu torch torchvision
      - name: Install the torch of the jobs
        env:
          TORCH: ${{ matrix.torch }}
          PYTHON_VERSION: ${{ matrix.python }}
        run: |
          .venv/bin/uv venv --python "$PYTHON_VERSION" "$RUNNER_TEMP/jobs"
          .venv/bin/uv pip install --python "$RUNNER_TEMP/jobs" --torch-backend cpu "torch==$TORCH" torchvision accelerate "numpy<2" setuptools
      - run: make test-check JOB_PYTHON="$RUNNER_TEMP/jobs/bin/python"
