"""Workers with different devices collect different cases, and none may be lost."""

import pytest

PAIR = "@needs(gpus=2)\ndef test_pair(): pass\n"


@pytest.mark.oldest
def test_a_case_that_only_a_wider_worker_collects_is_run_there(suite):
    suite.write(PAIR + "@pytest.mark.parametrize('d', range(len(DEVICES)))\ndef test_each(d): pass")
    assert "3 passed" in suite.run()
    assert suite.counts() == {"test_pair": 2, "test_each[0]": 1, "test_each[1]": 2}


def test_a_case_that_its_own_workers_lack_fails_the_run_by_name(suite):
    suite.write(
        "@needs(gpus=2)\n@pytest.mark.parametrize('n', [len(DEVICES)])\ndef test_n(n): pass"
    )
    output = suite.run(status=1)
    assert suite.outcomes() == {"test_n[1]": "error", "test_n[2]": "passed"}
    assert "collected this case, but a worker with 50% of 2 devices did not" in output


def test_ids_that_differ_in_every_worker_fail_the_run(suite):
    suite.write("""
        @pytest.mark.parametrize("n", [f"{WORKER}-{n}" for n in range(6)])
        def test_n(n): until(lambda: os.path.exists("refused"))
    """)
    suite.conftest("""
        def pytest_runtest_logreport(report):
            if report.failed: open("refused", "w").close()
    """)
    assert "give it an id that is the same in every worker" in suite.run("-n", "2", status=1)


def test_a_function_with_no_parameters_on_one_device_is_no_error(suite):
    suite.write(
        "@needs(gpus=2)\n@pytest.mark.parametrize('n', DEVICES[1:2] and [7])\ndef test_n(n): 0"
    )
    assert "1 passed, 1 skipped" in suite.run("--require-all")


@pytest.mark.parametrize(
    ("when", "how"),
    [
        ("", "items.remove(item)"),
        ("trylast=True", "items.remove(item)"),
        ("", "item.add_marker(pytest.mark.skip)"),
    ],
)
def test_a_case_that_a_conftest_drops_for_lack_of_devices_is_run(suite, machine, when, how):
    suite.write(PAIR + "def test_plain(): pass")
    suite.conftest(f"""
        @pytest.hookimpl({when})
        def pytest_collection_modifyitems(items):
            for item in list(items):
                if item.get_closest_marker("accelerator") and len(DEVICES) < 2:
                    {how}
    """)
    suite.run()
    assert suite.counts() == {"test_pair": 2, "test_plain": 1}
    wide_workers = [run for run in machine.runs() if len(run["devices"]) == 2]
    suite.run("-k", "plain")
    assert [run for run in machine.runs() if len(run["devices"]) == 2] == wide_workers


def test_such_a_case_is_counted_when_the_host_cannot_serve_it(suite):
    suite.write("@needs(gpus=8)\ndef test_wide(): pass\ndef test_plain(): pass")
    suite.conftest("""
        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items if not item.get_closest_marker("accelerator")]
    """)
    assert "1 skipped for lack of hardware" in suite.run()
    assert suite.outcomes() == {"test_plain": "passed", "test_wide": "skipped"}
    suite.run("--require-all", status=1)


@pytest.mark.oldest
def test_a_module_that_skips_itself_on_one_device_is_run(suite):
    skip = "if len(DEVICES) < 2: pytest.skip('one device', allow_module_level=True)\n"
    suite.write(skip + PAIR)
    suite.write("pytest.importorskip('not_installed')", "test_absent.py")
    assert "1 passed, 1 skipped" in suite.run()
    assert suite.counts() == {"test_pair": 2}


def test_a_folder_that_skips_itself_on_one_device_is_run(suite):
    skip = "if len(DEVICES) < 2: pytest.skip('too few', allow_module_level=True)"
    suite.write(skip, "multi/conftest.py")
    suite.write(PAIR, "multi/test_multi.py")
    assert " 1 passed in " in suite.run("--import-mode=importlib")


def test_a_marked_module_that_skips_itself_in_every_worker_lacks_hardware(suite):
    suite.write("def test_plain(): pass")
    skip = "if len(DEVICES) < 8: pytest.skip('too few', allow_module_level=True)"
    suite.write(f"{skip}\n@needs(gpus=8)\ndef test_wide(): pass", "test_wide.py")
    assert "2 cases: 1 skipped for lack of hardware" in suite.run()
    assert "too few" in suite.run("--require-all", status=1)


def test_require_all_finds_cases_of_which_one_device_shows_no_sign(suite):
    suite.write("def test_plain(): pass")
    suite.write("@needs(gpus=2)\ndef test_pair(): assert False", "test_ignored.py")
    suite.conftest("collect_ignore = ['test_ignored.py'] * (len(DEVICES) < 2)")
    suite.run("--require-all", status=1)
    assert suite.counts() == {"test_plain": 1, "test_pair": 2}


def test_so_does_a_need_that_names_them(suite, machine):
    suite.write("def test_plain(): pass\nif len(DEVICES) > 1:\n    def test_pair(): pass")
    machine.write("accelshard.toml", "[[need]]\ncases = 'test_pair'\ngpus = 2")
    assert "matches no case" not in suite.run()
    assert suite.counts() == {"test_plain": 1, "test_pair": 2}


def test_a_case_that_exists_only_with_more_than_it_asks_for_runs_there(suite):
    each = "@needs(gpus=1)\n@pytest.mark.parametrize('d', range(len(DEVICES)))\ndef test_d(d): 0"
    suite.write(PAIR + each)
    suite.run()
    assert suite.counts() == {"test_pair": 2, "test_d[0]": 1, "test_d[1]": 2}


def test_what_a_crashed_worker_was_sent_goes_to_one_that_has_it(suite, machine):
    machine.simulate("1xh100,1xl4", slots=1)
    suite.write("""
        if MASK == "0":
            def test_crash():
                open("begun", "w").close()
                until(lambda: os.path.exists("collected-gw1"))
                os._exit(1)
            def test_fp8(): pass
        else:
            until(lambda: os.path.exists("begun"))
        @pytest.mark.parametrize("n", range(6))
        def test_common(n): pass
    """)
    suite.conftest("""
        def pytest_xdist_node_collection_finished(node):
            open(f"collected-{node.gateway.id}", "w").close()
    """)
    assert "1 failed, 7 passed" in suite.run("-n", "2", status=1)


def test_a_case_that_one_kind_of_device_collects_runs_on_that_kind(suite, machine):
    machine.simulate("1xh100,1xl4", slots=1)
    suite.write("""
        meet("room", 2)
        @pytest.mark.parametrize("n", range(3))
        @pytest.mark.parametrize("mask", [MASK])
        def test_it(mask, n): assert mask == MASK
    """)
    assert "6 passed" in suite.run("-n", "2")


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
    assert "exists on no device, but not on 50% of 1 device" in suite.run("--import-mode=importlib")
    assert suite.counts() == {"test_deep": 1, "test_gpu": 1, "test_host": 0, "test_on[cuda]": 1}
    suite.run("--import-mode=importlib", "-k", "host")


def test_parameters_in_another_order_in_each_worker_fail_the_run(suite):
    suite.write("""
        configs = [{"size": 1}, {"size": 2}][:: 1 if WORKER == "gw0" else -1]
        @pytest.mark.parametrize("config", configs)
        def test_it(config): meet("room", 2)
    """)
    assert "different orders" in suite.run("-n", "2", status=1)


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
