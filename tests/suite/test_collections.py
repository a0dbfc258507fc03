"""The suite is what is collected with every device, and workers collect no more than they must."""

import json

import pytest

from support.machine import assert_refused

PAIR = "@needs(gpus=2)\ndef test_pair(): pass\n"


NOTES_IMPORT = "print(json.dumps([__name__, WORKER, DEVICES]), file=open('imports', 'a'))\n"


def imports(machine):
    """Gives the modules that each worker has imported since the last call, and its devices."""
    log, found = machine.cwd / "imports", {}
    for module, worker, devices in map(json.loads, log.read_text().splitlines()):
        found.setdefault((worker, len(devices)), set()).add(module)
    log.unlink()
    return found


@pytest.mark.oldest
def test_a_worker_on_whole_devices_collects_only_its_own_files(suite, machine):
    whole = "@needs(gpus=2, exclusive=True)\ndef test_pair(): pass"
    suite.write(NOTES_IMPORT + whole, "test_pair.py")
    suite.write(NOTES_IMPORT + "def test_small(): pass", "test_small.py")
    suite.write(NOTES_IMPORT, "other/conftest.py")
    suite.write(NOTES_IMPORT + "def test_deep(): pass", "other/test_deep.py")
    suite.run("-n", "1", "--import-mode=importlib")
    assert [seen for (_, count), seen in imports(machine).items() if count == 2] == [{"test_pair"}]


def test_a_worker_that_lacks_its_case_without_the_other_files_collects_them_all(suite):
    suite.write("os.environ['MODELS'] = 'a b'", "test_a_registry.py")
    suite.write("""
        @needs(gpus=2)
        @pytest.mark.parametrize("model", os.environ.get("MODELS", "").split())
        def test_it(model): pass
    """)
    suite.run("-n", "1")
    assert suite.counts() == {"test_it[a]": 2, "test_it[b]": 2}


@pytest.mark.parametrize("case", ["test_plain", "test_pair", "test_skips"])
def test_a_case_named_by_its_id_is_imported_at_most_twice(suite, machine, case):
    suite.write(
        f"{NOTES_IMPORT}time.sleep(0.6)\n{PAIR}def test_plain(): pass\n"
        "@pytest.mark.skipif(len(DEVICES) < 2, reason='too few')\ndef test_skips(): pass"
    )
    assert "1 passed" in suite.run("-n", "8", f"test_it.py::{case}")
    assert len(imports(machine)) == 2


def test_workers_start_while_a_slow_suite_is_collected_and_then_run_their_cases(suite, machine):
    suite.write(
        NOTES_IMPORT
        + "if len(DEVICES) > 1: until(lambda: 'gw0' in open('imports').read())\n"
        + "def test_plain(): pass\n@needs(gpus=2, exclusive=True)\ndef test_whole(): pass"
    )
    suite.run("-n", "1")
    assert [(call.name, call.worker) for call in suite.calls()] == [
        ("test_plain", "gw0"),
        ("test_whole", "gw2"),
    ]
    assert len(imports(machine)) == 3


def test_the_last_collection_starts_cases_early_but_does_not_decide_what_runs(suite, machine):
    cases = """
        if len(DEVICES) == 4: {collector}
        def test_early(): open("early", "w").close()
        {marker}
        def test_changed(): pass
        if {exists}:
            def test_gone(): assert len(DEVICES) == 4 or not os.path.exists("edited")
    """
    machine.env["ACCELSHARD_ESTIMATES"] = "estimates.json"
    is_slow = "until(lambda: os.path.exists('unasked'))"
    suite.conftest("if WORKER == 'gw0': open('unasked', 'w').close()")
    suite.write(cases.format(collector=is_slow, marker="", exists="True"))
    suite.run("-n", "1")
    machine.write("edited", "")
    waits = "until(lambda: os.path.exists('ran') and 'test_gone' in open('ran').read())"
    edited = cases.format(collector=waits, marker="@needs(gpus=2)", exists="len(DEVICES) == 1")
    suite.write(edited + "    def test_new(): pass")
    suite.run("-n", "1")
    assert suite.outcomes() == dict.fromkeys(["test_early", "test_changed", "test_new"], "passed")
    assert suite.counts()["test_changed"] == 2

    stored = machine.cwd / "estimates.json.collection"
    stored.write_text(stored.read_text()[:-9])
    suite.write("def test_other(): pass")
    assert "1 passed" in suite.run("-n", "1")


def test_ids_that_differ_in_every_worker_run_in_the_collector_or_fail_the_run(suite):
    suite.write("@pytest.mark.parametrize('n', [WORKER])\ndef test_n(n): pass")
    suite.run("-n", "1")
    assert suite.counts() == {"test_n[gw1]": 4}
    assert "give it an id and parameters" in suite.run("-n", "1", "--exclusive", status=1)


def test_parameters_in_another_order_in_each_worker_still_run_once_each(suite):
    suite.write("""
        configs = [{"size": 1}, {"size": 2}, {"size": 3}][:: 1 if WORKER == "gw0" else -1]
        @pytest.mark.parametrize("config", configs)
        def test_it(config): os.mkdir(f"size-{config['size']}")
    """)
    assert "3 passed" in suite.run("-n", "2")


def test_cases_of_one_node_id_in_two_files_each_run(suite, machine):
    machine.write("ci/pytest.ini", "[pytest]")
    suite.write("@needs(gpus=2)\ndef test_it(): assert False", "a/test_one.py")
    suite.write("def test_it(): pass", "b/test_two.py")
    files = "a/test_one.py", "b/test_two.py"
    assert "1 failed, 1 passed" in suite.run("-c", "ci/pytest.ini", *files, status=1)


def test_a_stated_need_holds_whatever_its_parameters_are_elsewhere(suite):
    suite.write("@needs(gpus=2)\n@pytest.mark.parametrize('mesh', [DEVICES])\ndef test_it(mesh): 0")
    suite.run()
    assert suite.counts() == {"test_it[mesh0]": 2}


def test_a_module_that_skips_itself_for_memory_is_collected_on_whole_devices(suite):
    suite.write("def test_plain(): pass")
    suite.write(
        """
        if "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ:
            pytest.skip("needs 40GB free", allow_module_level=True)
        def test_large(): pass
        """,
        "test_large.py",
    )
    assert " 2 passed in " in suite.run("-n", "1")


def test_plugins_hear_first_of_the_end_of_a_worker_that_has_the_whole_suite(suite, machine):
    suite.write("def test_plain(): pass")
    suite.write(PAIR, "test_pair.py")
    suite.conftest("""
        def pytest_sessionfinish(session):
            if WORKER: session.config.workeroutput["items"] = len(session.items)
        def pytest_testnodedown(node):
            print(node.workeroutput["items"], file=open("down", "a"))
    """)
    suite.run("-n", "1")
    assert (machine.cwd / "down").read_text().split() == ["2", "1", "1"]


def test_max_gpus_caps_what_is_collected_and_what_states_no_count(suite):
    suite.write("""
        @pytest.mark.parametrize("d", range(len(DEVICES)))
        def test_each(d): pass
        def test_three(): len(DEVICES) > 2 or pytest.skip("too few")
        @pytest.mark.multiaccelerator
        def test_jax(): pass
        @needs(gpus=3)
        def test_stated(): pass
    """)
    output = suite.run("-n", "1", ACCELSHARD_MAX_GPUS="2")
    assert (
        "--max-gpus 2: the suite was collected, and skips were tried again, with 2 of 4" in output
    )
    ran = {call.name: len(call.devices) for call in suite.calls()}
    assert ran == {
        "test_each[0]": 1,
        "test_each[1]": 2,
        "test_three": 2,
        "test_jax": 2,
        "test_stated": 3,
    }
    assert_refused(suite.machine.run("pytest", "--max-gpus", "0"), "--max-gpus")


def test_a_run_on_no_gpu_takes_no_lease(suite, machine):
    machine.hold("--gpus", "all", "--exclusive")
    suite.write("def test_plain(): pass\ndef test_skips(): DEVICES or pytest.skip('no GPU')")
    assert "1 passed, 1 skipped" in suite.run("--gpus", "0", "--wait", "0")


def test_a_case_that_a_conftest_drops_is_counted_if_the_host_cannot_serve_it(suite):
    suite.write("@needs(gpus=8)\ndef test_wide(): pass\ndef test_plain(): pass")
    suite.conftest("""
        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items if not item.get_closest_marker("accelerator")]
    """)
    assert "1 skipped for lack of hardware" in suite.run()
    assert suite.outcomes() == {"test_plain": "passed", "test_wide": "skipped"}
    suite.run("--require-all", status=1)


def test_a_marked_module_that_skips_itself_in_every_worker_lacks_hardware(suite):
    suite.write("def test_plain(): pass")
    skip = "if len(DEVICES) < 8: pytest.skip('too few', allow_module_level=True)"
    suite.write(f"{skip}\n@needs(gpus=8)\ndef test_wide(): pass", "test_wide.py")
    assert "2 cases: 1 skipped for lack of hardware" in suite.run()
    assert "too few" in suite.run("--require-all", status=1)


def test_an_error_in_collecting_is_reported_once_and_the_rest_run(suite):
    suite.write(PAIR + "def test_plain(): pass")
    suite.write("assert len(DEVICES) < 2", "test_broken_on_two.py")
    suite.write("import not_installed", "test_broken.py")
    assert "2 passed, 2 errors" in suite.run("-n", "3", status=1)


def test_a_worker_on_the_cpu_need_not_import_what_others_run(suite):
    suite.write("assert DEVICES", "gpu/conftest.py")
    suite.write("def test_deep(): pass", "gpu/test_deep.py")
    suite.write("assert DEVICES\ndef test_gpu(): pass", "test_gpu.py")
    suite.write("""
        @needs(gpus=0)
        def test_host(): pass
        @pytest.mark.parametrize("where", ["cuda" if DEVICES else "cpu"])
        def test_on(where): pass
    """)
    assert "4 passed in" in suite.run("--import-mode=importlib")
    assert suite.counts() == {"test_deep": 1, "test_gpu": 1, "test_host": 0, "test_on[cuda]": 1}


def test_cases_with_one_node_id_each_run(suite):
    suite.write("def test_twice(): pass")
    assert "2 passed" in suite.run("--keep-duplicates", "test_it.py", "test_it.py")


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_runtest_protocol(item): return item.name == 'test_b' or None",
        "def pytest_collection_finish(session): session.items.reverse()",
        "@pytest.hookimpl(tryfirst=True)\ndef pytest_runtestloop(): return WORKER and True",
    ],
)
def test_a_hook_that_drops_or_swaps_cases_fails_the_run(suite, hook):
    suite.write("def test_a(): pass\ndef test_b(): pass")
    suite.conftest(hook)
    result = suite.machine.run("pytest", "-n", "1")
    assert result.returncode == 1 or len(suite.ran()) == 2


def test_no_case_at_all_is_pytests_status_5(suite):
    suite.write(PAIR)
    suite.run("-k", "nothing", status=5)
