# One B200: 32 tests at a time, no multi-device tests, and one JAX case excluded.
name: b200
on: [push]
jobs:
  test:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: pipx install "git+${{ vars.ACCELSHARD_GIT_URL }}"
      # Check this file in. It is written here only to keep the example in one piece.
      - name: Configure
        run: |
          cat > accelshard.toml <<'TOML'
          slots-per-device = 32
          jobs = 32

          [[exclude]]
          cases = ["*PmapTest.testSizeOverflow"]
          reason = "allocates more than a slot"
          TOML
      - run: accelshard bazelrc --preset jax -o accelshard.bazelrc
      - run: bazel test --config=single_gpu //...
