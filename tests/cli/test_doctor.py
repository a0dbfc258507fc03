"""`accelshard doctor`."""

import re

import pytest

from support.stand_ins import LOST, NO_PERMISSION, UNKNOWN


def findings(machine, **variables):
    """The exit status, and everything that is not "ok"."""
    result = machine.run("doctor", **variables)
    assert result.stderr == ""
    lines = [line for line in result.stdout.splitlines() if not line.startswith("ok")]
    assert all("fix: " in line for line in lines[1::2])
    return result.returncode, "\n".join(lines)


@pytest.fixture
def project(machine):
    machine.nvidia({}, {})
    machine.env["ACCELSHARD_BAZEL"] = "true"
    machine.write("MODULE.bazel", "")
    machine.write("accelshard.toml", "[[exclude]]\ntargets = ['//a']\nreason = 'r'")
    machine.write(".bazelrc", "try-import %workspace%/accelshard.bazelrc\n")
    machine.ok("bazelrc", "-o", "accelshard.bazelrc", "--tags=-no_oss", "--preset=jax")
    return machine


def test_a_sound_workspace_has_no_findings(project):
    assert "bazel:" not in findings(project)[1]
    assert project.run("doctor").returncode == 0


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("test:single_gpu --test_tag_filters=gpu", 1, "overrides the --test_tag_filters"),
        ("test:multi_gpu --test_env=A=b", 1, "also defines multi_gpu"),
        ("build:cpu --test_tag_filters=gpu", 0, "also defines cpu"),
        ("test:ci --config=cpu --keep_going", 1, "follows our excluded targets"),
        ("build:asan --run_under //tools:asan", 0, "sets --run_under for config asan"),
        ("test --run_under=build/parallel_gpu_execute.sh", 0, "accelshard replaces it"),
        ("test --run_under=accelshard", 1, "not found on the PATH that Bazel gives tests"),
        ("test \\\n --local_test_jobs=65", 0, "65 tests at once on 64 slots"),
        ("import accelshard.bazelrc", 1, "both import accelshard.bazelrc"),
        ("build --sandbox_tmpfs_path=/dev/shm", 1, "its own /dev/shm"),
        ("build '--sandbox_tmpfs_path=/dev/shm", 1, "its own /dev/shm"),
    ],
)
@pytest.mark.sampled
def test_flags_that_work_against_ours_are_found(project, line, status, words):
    with (project.cwd / ".bazelrc").open("a") as rc:
        rc.write(line)
    found_status, text = findings(project)
    assert found_status == status
    assert words in text


def test_an_import_that_depends_on_bazels_version_is_followed(project):
    project.write(".bazelrc", "try-import-if-bazel-version >=9.0.0 %workspace%/accelshard.bazelrc")
    assert "bazel:" not in findings(project)[1]


def test_generating_a_file_that_is_imported_twice_says_so(project):
    project.write(".bazelrc", "try-import %workspace%/accelshard.bazelrc\n" * 2)
    result = project.run("bazelrc", "-o", "accelshard.bazelrc")
    assert (result.returncode, ".bazelrc:2 both import" in result.stderr) == (125, True)


def test_a_generated_file_that_is_stale_or_not_imported(project):
    project.nvidia({})
    project.write(".bazelrc", "")
    status, text = findings(project)
    assert status == 1
    assert "is stale" in text
    assert "no rc file imports" in text


def run_the_fix(machine, output):
    result = machine.call("sh", "-c", re.search("fix: run `(.*)`", output)[1])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--preset=jax", "--prefix=gpu_", "--tags=-a,b", "--tags=it's", "--no-patterns"],
        ["--run-under=env 'A=b $c'", "--slots-per-device=3", "--ids=index", "--min-devices=2"],
        ["--remote", "--simulate=4xh100", "--capability=7.5"],
    ],
)
def test_the_fix_for_a_stale_file_keeps_its_options(project, options):
    file = project.cwd / "it's a.bazelrc"
    project.write(".bazelrc", f'import "{file}"')
    (project.cwd / "accelshard.bazelrc").unlink()
    project.ok("bazelrc", "-o", file, *options)
    project.write("accelshard.toml", "slots-per-device = 5")
    status, text = findings(project)
    assert status == 1
    run_the_fix(project, text)
    assert "bazel:" not in findings(project)[1]
    assert file.read_text() == project.ok("bazelrc", *options)


def test_a_file_is_stale_once_a_repository_is_renamed(project):
    project.write("accelshard.toml", "[[need]]\ntargets = '@k//...'\ngpus = 2")
    project.ok("bazelrc", "-o", "accelshard.bazelrc")
    project.write("MODULE.bazel", 'bazel_dep(name = "kernels", repo_name = "k")')
    assert "is stale" in findings(project)[1]


def test_the_module_and_the_command_accept_each_others_files(workspace, machine):
    machine.simulate("2xh100")
    module = [workspace.launcher, "run", "@accelshard", "--"]
    file = workspace.path / "accelshard.bazelrc"
    for slots, writer, judge in ((2, module, ["accelshard"]), (3, ["accelshard"], module)):
        assert machine.call(*writer, "bazelrc", "-o", file.name).returncode == 0
        wrapper = re.search("--run_under=.*", file.read_text())[0]
        assert "1 generated file" in machine.call(*judge, "doctor").stdout
        machine.write("accelshard.toml", f"slots-per-device = {slots}")
        run_the_fix(machine, machine.call(*judge, "doctor").stdout)
        assert "1 generated file" in machine.call(*judge, "doctor").stdout
        assert wrapper in file.read_text()


@pytest.mark.parametrize(
    ("gpus", "driver", "variables", "status", "words"),
    [
        ([{}], {"init": 18}, {}, 1, "version mismatch"),
        ([{"failing": LOST}, {}], {}, {}, 0, "GPU is lost"),
        ([{"failing": LOST}], {}, {}, 1, "GPU is lost"),
        ([{"used": 70000}], {}, {}, 0, "outside the pool"),
        ([{}], {}, {"CUDA_VISIBLE_DEVICES": "4"}, 0, "hides every device"),
        ([{}], {}, {"ACCELSHARD_GPU": "2"}, 0, "did you mean ACCELSHARD_GPUS"),
        ([{}], {}, {"ACCELSHARD_GPUS": "many"}, 1, "'many' is not valid"),
        ([{}], {}, {"ACCELSHARD_STATE_DIR": "/proc/leases"}, 1, "cannot keep leases"),
    ],
)
def test_problems_of_the_host(machine, gpus, driver, variables, status, words):
    machine.nvidia(*gpus, **driver)
    found_status, text = findings(machine, **variables)
    assert found_status == status
    assert words in text


def test_the_variables_of_a_whole_run_are_not_taken_for_typos(machine):
    _, text = findings(machine, ACCELSHARD_MAX_GPUS="2", ACCELSHARD_RESULTS="results")
    assert "is not read" not in text


@pytest.mark.parametrize(
    ("gpu", "fix"),
    [
        ({"mode": 2}, "`nvidia-smi -i {uuid} -c DEFAULT`"),
        ({"mig": 0}, "`nvidia-smi -i {uuid} -mig 0`"),
        ({"no_handle": NO_PERMISSION}, "get access"),
        ({"recovery": 1}, "reset or repair"),
    ],
)
def test_a_reset_is_advised_only_where_no_setting_is_at_fault(machine, gpu, fix):
    uuids = machine.nvidia(gpu, {})
    advice = findings(machine)[1].splitlines()[1]
    assert fix.format(uuid=uuids[0]) in advice
    assert ("reset" in advice) == ("recovery" in gpu)


def test_unknown_memory_is_said_to_mean_one_slot_unless_slots_are_set(machine):
    machine.nvidia({"no_memory": UNKNOWN}, {})
    status, text = findings(machine)
    assert (status, "nvidia:1" in text) == (0, False)
    assert re.search("nvidia:0 has one slot.*Unknown Error\n.*slots-per-device", text)
    machine.write("accelshard.toml", "slots-per-device = 4")
    assert "nvidia:0 serves no test that states bytes" in findings(machine)[1]


@pytest.mark.parametrize(
    ("variables", "cause", "fix"),
    [
        ({"ACCELSHARD_GPUS": "2; 3"}, "'2; 3' is not valid", "give a whole number"),
        ({"ACCELSHARD_STATE_DIR": "/proc/a; b"}, "/proc/a; b: No such file", "mend that, or"),
        ({}, "nvidia:1: its compute mode is Prohibited)", "for nvidia:0, reset or repair it"),
    ],
)
def test_a_fix_is_whole_whatever_its_cause_holds(machine, variables, cause, fix):
    machine.nvidia({"failing": LOST}, {"mode": 2})
    lines = machine.run("doctor", **variables).stdout.splitlines()
    [position] = [n for n, line in enumerate(lines) if line.startswith("error") and cause in line]
    assert lines[position + 1].strip().startswith(f"fix: {fix}")


def test_a_bad_configuration_is_reported_once(project):
    project.write("accelshard.toml", "job = 3")
    status, text = findings(project)
    assert (status, text.count("unknown key 'job'")) == (1, 1)


def test_a_containers_own_shared_memory_is_pointed_out_with_the_mount_to_add(machine, as_root):
    del machine.env["ACCELSHARD_STATE_DIR"]
    script = "mount -t tmpfs shm /dev/shm && accelshard doctor"
    output = machine.call("unshare", "--mount", "sh", "-c", script).stdout
    assert "-v /dev/shm/accelshard:/dev/shm/accelshard" in output
