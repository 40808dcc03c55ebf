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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Test, with the kernels on the GPU
        run: make test
      - name: Check and time the whole machine
        if: ${{ !cancelled() }}
        run: make report DIR=mac-report ARGS="--timeout 300"
      - name: Show the page, which must declare the virtual GPU
        if: ${{ !cancelled() }}
        run: |
          cat mac-report/page.md >> "$GITHUB_STEP_SUMMARY"
          grep -q "The GPU is virtual" mac-report/page.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: virtual-gpu-report
          path: mac-report
