# pytest in a ROCm container on Python 3.10, with two xdist workers on each of four GPUs.
name: rocm-pytest
on: [push]
jobs:
  test:
    runs-on: [self-hosted, linux]
    container:
      image: rocm/dev-ubuntu-22.04 # its python3 is 3.10; add git to it
      options: --device=/dev/kfd --device=/dev/dri --group-add=video --ipc=host
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: python3 -m pip install pytest-xdist "git+${{ vars.ACCELSHARD_GIT_URL }}"
      - run: accelshard exec --slots-per-device 2 -- python3 -m pytest -n 8
      - run: accelshard report --run last --format markdown >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
