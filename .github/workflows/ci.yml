name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-22.04 # later images forbid the user namespaces that the Slurm and full-disk tests need
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # torch's wheels would take gigabytes of the runner's disk twice
