"""A Bazel that is too old. A script stands in for it, and says what 6.5.0 and 7.3.1 say."""

import json

import pytest

COMPLAINT = "ERROR: --execution_log_compact_file= :: Unrecognized option"


def drive(machine, version, on_test=f"echo '{COMPLAINT}' >&2; exit 2"):
    script = f"""
        #!/bin/sh
        echo "$1 $2" >> calls
        case $2 in
          version) echo 'Bazelisk version: v1.20.0'; echo 'Build label: {version}' ;;
          test) {on_test} ;;
          *) exit 37 ;;
        esac
    """
    bazel = machine.write("bazel", script, 0o755)
    return machine.run("bazel", "--nohome_rc", "test", "//...", ACCELSHARD_BAZEL=str(bazel))


def answering_as(machine, version):
    events = [
        {"id": {"started": {}}, "started": {"buildToolVersion": version}},
        {"id": {"buildFinished": {}}, "finished": {}},
    ]
    machine.write("events", "\n".join(map(json.dumps, events)))
    return (
        'for word; do case $word in --build_event_json_file=*) cp events "${word#*=}";; esac; done'
    )


def assert_too_old(result, version):
    _asking, line = result.stderr.splitlines()
    assert result.returncode == 125
    assert f"Bazel {version} is too old: accelshard needs 7.4.1 or later; upgrade it" in line


@pytest.mark.parametrize("label", ["6.5.0", "7.3.1- (@non-git)"])
def test_one_that_refuses_our_flags_gets_one_line(machine, label):
    assert_too_old(drive(machine, label), label[:5])


def test_so_does_one_that_takes_them(machine):
    assert_too_old(drive(machine, "7.4.0", answering_as(machine, "7.4.0")), "7.4.0")


@pytest.mark.parametrize("label", ["7.4.1", "7.10.0", "10.0.0-pre.20270101.1", ""])
def test_any_other_is_heard_out(machine, label):
    result = drive(machine, label)
    assert (result.returncode, COMPLAINT in result.stderr) == (2, True)


def test_one_that_answers_is_not_asked_its_version(machine):
    result = drive(machine, "7.4.1", answering_as(machine, "7.4.1"))
    assert "too old" not in result.stderr
    assert "version" not in (machine.cwd / "calls").read_text()


@pytest.mark.parametrize(("pinned", "warns"), [("7.3.1\n", True), ("7.4.1", False), ("7.x", False)])
def test_doctor_reads_the_pinned_version(machine, pinned, warns):
    machine.write("MODULE.bazel", "")
    machine.write(".bazelversion", pinned)
    assert ("is too old" in machine.ok("doctor", ACCELSHARD_BAZEL="true")) == warns
