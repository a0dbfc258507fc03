# A benchmark that needs the GPU to itself. On a runner with no GPU the same step uses the CPU.
# accelshard writes only to stderr, so the results file holds just the benchmark's output.
name: benchmark
on: [push]
jobs:
  benchmark:
    strategy:
      matrix:
        runner: [self-hosted, ubuntu-latest]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: pipx install "git+${{ vars.ACCELSHARD_GIT_URL }}"
      - run: bazel build //:benchmark
      - run: accelshard exec --exclusive -- bazel-bin/benchmark > results.txt
