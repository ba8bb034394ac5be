name: hardware

# No pull_request trigger: a fork's code must never reach a self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: hardware

jobs:
  gpu:
    # Set this repository variable once a runner exists, or the job would wait for one.
    if: vars.ROCM_ONNXRUNTIME != ''
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 60
    env:
      # What pip should install for the runner's ROCm, such as onnxruntime-migraphx.
      ONNXRUNTIME: ${{ vars.ROCM_ONNXRUNTIME }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install nox
      - run: xargs .venv/bin/nox -s hardware -- <<< "$ONNXRUNTIME"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: hardware-report
          path: build/hardware-report.md

  action:
    if: vars.ROCM_ONNXRUNTIME != ''
    needs: gpu
    runs-on: [self-hosted, linux, rocm]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./
        with:
          onnxruntime: ${{ vars.ROCM_ONNXRUNTIME }}
      - run: ortrocm bench
