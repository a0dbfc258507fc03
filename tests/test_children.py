"""Calling one of our functions in a child process."""

import json
import os
import signal

import pytest

from accelshard.base import children
from accelshard.base.errors import Error
from accelshard.rules.file import parse_tags

from support.machine import PATIENCE


def run(*arguments):
    return children.run(*arguments, time_limit=PATIENCE)


def test_arguments_and_results_may_be_larger_than_a_pipe():
    text = "é\udcff" * 100_000
    assert run(json.dumps, text) == json.dumps(text)


def test_what_is_printed_stays_out_of_the_reply():
    assert run(os.system, "seq 100000") == 0


def test_an_error_comes_back_with_its_fix():
    with pytest.raises(Error, match="--tags: 'a b' is not a tag; write gpu"):
        run(parse_tags, ["a b"], "--tags")


def test_an_exit_without_a_reply_is_a_crash():
    with pytest.raises(children.CrashError) as raised:
        run(os._exit, 0)
    assert raised.value.description == "crashed with status 0: no message"


def test_the_time_limit_is_counted_in_heartbeats():
    beats = []
    with pytest.raises(TimeoutError):
        children.run(signal.pause, time_limit=0.5, heartbeat=lambda: beats.append(1))
    assert len(beats) == 2
