name: Apple silicon

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-and-bench:
    # This runner's GPU is virtual. The harness detects that, and the report says so.
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Test, with the kernels on the GPU
        run: make test
      - name: Check each kernel
        if: ${{ !cancelled() }}
        run: .venv/bin/kopitiam-mlx doctor
      - name: Run the harness
        if: ${{ !cancelled() }}
        run: |
          make bench ARGS="--preset qwen2.5-0.5b --seq 1,2,8,32,33,256 --contenders metal,cpu,stock,dense --report mac-report"
          grep -q "The GPU is virtual" mac-report/report.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: virtual-gpu-report
          path: mac-report
