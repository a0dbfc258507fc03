"""The sampler and its readers, on a clock that the test sets."""

from types import SimpleNamespace

import pytest

from accelshard.memory import sampler, trace


@pytest.mark.parametrize("milliseconds", range(0, 10, 3))
def test_a_sample_is_late_from_the_moment_that_a_reader_gives_up_on_it(
    tmp_path, monkeypatch, milliseconds
):
    now = 100 + milliseconds / 1000
    for module in (sampler, trace):
        monkeypatch.setattr(module, "host_time", lambda: now)
    for name in (trace.TRACE, trace.ASKS):
        (tmp_path / name).touch()
    writer = sampler._Sampler(str(tmp_path), SimpleNamespace(changes=list))
    reader = trace.Trace(str(tmp_path))

    writer._sample()
    reader.catch_up()
    assert reader.has_watched_since(0)
    while reader.has_watched_since(0):
        now += 0.0001
    writer._sample()
    reader.catch_up()
    assert not reader.has_watched_since(0)
    assert reader.has_watched_since(reader.end)
