name: nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  scenarios:
    name: scenarios (${{ matrix.name }})
    strategy:
      fail-fast: false
      matrix:
        # To check a GPU too, set the repository's variable GPU_RUNNER to the label of a runner
        # that has one, and nvcc.
        name: ${{ fromJSON(vars.GPU_RUNNER && '["cpu", "gpu"]' || '["cpu"]') }}
    runs-on: ${{ matrix.name == 'gpu' && vars.GPU_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4

      - name: Restore the history of earlier nights
        uses: actions/cache/restore@v4
        with:
          path: reports/nightly/history.json
          key: history-${{ matrix.name }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ matrix.name }}-

      - name: Check that the GPU is what gets tested
        if: matrix.name == 'gpu'
        run: |
          make demo
          build/detcheck doctor
          build/detcheck run scenarios/invariance.yaml --set engine.backend=cuda

      - run: make nightly

      - name: Save the history
        if: always()
        uses: actions/cache/save@v4
        with:
          path: reports/nightly/history.json
          key: history-${{ matrix.name }}-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports-${{ matrix.name }}
          path: reports/nightly

  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make test-full
      - run: make test-threads coverage

  # Every suite. Those of the GPU simulator need nvcc, and two MPI hosts need namespaces.
  sanitizers:
    runs-on: ubuntu-24.04
    container: {image: "nvidia/cuda:13.0.0-devel-ubuntu24.04", options: --privileged --init}
    timeout-minutes: 180
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git make
      - uses: actions/checkout@v4
      - run: tools/packages.sh install clang sanitizers
      - run: make test THOROUGH=1 CC=clang SANITIZE=address,undefined

  fuzz:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make fuzz

  slurm:
    runs-on: ubuntu-24.04
    container: {image: "debian:12", options: --privileged} # for the nodes' namespaces
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq make
      - run: make test-slurm

  engines:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow a network namespace without root
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-engines
