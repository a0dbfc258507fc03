# A runner with four AMD GPUs: the single-GPU tests, and then the multi-GPU ones.
name: rocm
on: [push]
jobs:
  test:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: pipx install "git+${{ vars.ACCELSHARD_GIT_URL }}"
      - run: accelshard bazelrc -o accelshard.bazelrc
      - run: bazel test --config=single_gpu //...
      - run: bazel test --config=multi_gpu //...
        if: ${{ !cancelled() }}
