# One pytest suite over three runners, with one verdict. "Re-run failed jobs" runs only what has not passed.
name: many-hosts
on: [push]
jobs:
  test:
    runs-on: [self-hosted, linux]
    strategy:
      fail-fast: false
      matrix:
        shard: [0, 1, 2]
    steps:
      - uses: actions/checkout@v4
      - name: Install accelshard
        run: python3 -m pip install pytest-xdist "git+${{ vars.ACCELSHARD_GIT_URL }}"
      - uses: actions/download-artifact@v4 # this shard's earlier attempts, if any
        with:
          pattern: results-${{ matrix.shard }}
          merge-multiple: true
          path: results
      - run: accelshard pytest --shard ${{ matrix.shard }}/3 --results results --resume
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.shard }}
          path: results
          overwrite: true
  verdict:
    needs: test
    if: always()
    runs-on: ubuntu-latest
    steps:
      - name: Install accelshard
        run: python3 -m pip install "git+${{ vars.ACCELSHARD_GIT_URL }}"
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: results
      - run: accelshard merge --require-all --junit-xml report.xml results
      - run: accelshard report results --format markdown >> "$GITHUB_STEP_SUMMARY"
        if: always()
