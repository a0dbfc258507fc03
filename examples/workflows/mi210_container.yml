# A container with two MI210s, the project's own tag filters, and excluded googletest cases.
name: mi210
on: [push]
jobs:
  test:
    runs-on: [self-hosted, linux]
    container:
      image: rocm/dev-ubuntu-22.04 # add Bazel and git to it
      options: >-
        --device=/dev/kfd --device=/dev/dri/renderD128 --device=/dev/dri/renderD129
        --group-add=video --ipc=host
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: python3 -m pip install "git+${{ vars.ACCELSHARD_GIT_URL }}"
      # Check this file in. It is written here only to keep the example in one piece.
      - name: Configure
        run: |
          cat > accelshard.toml <<'TOML'
          tags = ["-no_oss", "-oss_serial"]

          [[exclude]]
          cases = ["SortingTest.*", "CopyTest.Peer"]
          when = { arch = "gfx90a" }
          reason = "radix sort miscompiles, and peer copies hang"
          TOML
      - run: accelshard bazelrc -o accelshard.bazelrc
      - run: bazel test --config=single_gpu //...
