"""Help and shell completion."""

import re

from support.machine import assert_refused


def test_every_commands_help_has_an_example(machine):
    overview = machine.ok("--help")
    commands = re.findall(r"^  ([a-z-]+)  ", overview.partition("Commands:")[2], re.MULTILINE)
    assert len(commands) == 13
    assert "Examples:" in overview
    for command in commands:
        assert re.search(rf"Examples?:.*accelshard {command}", machine.ok(command, "--help"), re.S)


def test_bash_completes_commands_options_and_choices(machine):
    def complete(*words):
        script = f"""eval "$(_ACCELSHARD_COMPLETE=bash_source accelshard)"
            COMP_WORDS=(accelshard {" ".join(words)}); COMP_CWORD={len(words)}
            _accelshard_completion accelshard; echo "${{COMPREPLY[@]}}" """
        return machine.call("bash", "-c", script).stdout.split()

    assert complete("baz") == ["bazelrc", "bazel"]
    assert complete("exec", "--sha") == ["--shards", "--shard"]
    assert complete("tags", "--config", "m") == ["multi_gpu", "mixed_gpu"]


def test_options_before_a_command_are_explained(machine):
    assert_refused(machine.run("--simulate", "4xh100", "devices"), "options go after the command")


def test_a_mistyped_command_gets_the_nearest(machine):
    assert_refused(machine.run("devcies"), "accelshard devices")
