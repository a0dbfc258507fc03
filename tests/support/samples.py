"""What each release wrote and printed, in a folder of tests/released/samples/.

0.1.0 is commit 701dc07, and 0.2.0 is f0f9512. 0.3.0 has only the formats that it added or extended.
The files are the releases' own output, but for the installation's paths in ACCELSHARD_LEASE and
local.bazelrc.in. Never edit them.
"""

import pytest

from support.machine import ROOT

SAMPLES = ROOT / "tests/released/samples"
RELEASES = sorted(SAMPLES.iterdir())


def each_release_with(sample):
    releases = [release for release in RELEASES if (release / sample).exists()]
    assert releases, sample
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.name)


def assert_includes(found, sample, any_value=(), path=""):
    """A JSON document has all the sample's keys and values. It may have more keys."""
    if isinstance(sample, dict):
        for key, value in sample.items():
            assert key in found, f"{path}.{key}"
            if key not in any_value:
                assert_includes(found[key], value, any_value, f"{path}.{key}")
    elif isinstance(sample, list):
        assert len(found) == len(sample), path
        for number, pair in enumerate(zip(found, sample, strict=True)):
            assert_includes(*pair, any_value, f"{path}[{number}]")
    elif isinstance(sample, float):
        assert found == pytest.approx(sample, abs=0.001), path
    else:
        assert found == sample, path
