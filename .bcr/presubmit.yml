# What Bazel's registry runs before it accepts a version. tests/test_release.py runs the same.

matrix:
  # Linux, with pip and a python3 of 3.10 or later.
  platform: [debian12, ubuntu2204, ubuntu2404]
  bazel: [7.x, 8.x, 9.x]

tasks:
  wrapper:
    name: Build the wrapper as a dependency
    platform: ${{ platform }}
    bazel: ${{ bazel }}
    build_targets:
      - "@accelshard//:accelshard"

bcr_test_module:
  module_path: examples/bazel
  matrix:
    platform: [debian12, ubuntu2204, ubuntu2404]
    bazel: [7.x, 8.x, 9.x]
  tasks:
    example:
      name: Lease simulated GPUs to the example's tests
      platform: ${{ platform }}
      bazel: ${{ bazel }}
      test_flags:
        - --run_under=@accelshard
        - --test_env=ACCELSHARD_SIMULATE=4xh100
      # Those that need no generated bazelrc. Each fails unless it is shown the GPUs that it needs.
      test_targets:
        - //:allreduce_test
        - //:big_model_test
        - //:sort_test
