"""The commands of docs/contributing.md, and the registry entry that the files in .bcr/ describe."""

import base64
import difflib
import hashlib
import json
import re
import shutil
import sys
import tarfile
import textwrap

import pytest
import yaml

from support.machine import ROOT

VERSION = "98.7.6"  # in no file of the project, so whatever shows it has read the one source
PLACEHOLDERS = {"OWNER": "owner", "REPO": "repo", "TAG": f"v{VERSION}", "VERSION": VERSION}


def checklist_commands():
    blocks = re.findall(
        r"```sh\n(.*?) *```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL
    )
    return [textwrap.dedent(block) for block in blocks]


@pytest.fixture
def release(machine, checkout):
    """Commits a new version and runs these commands. Gives the folder of what they made."""

    def run(commands):
        source = checkout / "accelshard/__init__.py"
        source.write_text(re.sub('(?<=__version__ = ")[^"]+', VERSION, source.read_text()))
        script = f"cd '{checkout}'\ngit commit -qam release\n{commands}"
        result = machine.call("sh", "-ec", script)
        assert result.returncode == 0, result.stdout + result.stderr
        return checkout / "dist"

    return run


def test_the_wheel_has_the_version_of_the_one_source(machine, release):
    machine.use_package_index()
    [wheel] = release("".join(checklist_commands())).glob("*.whl")
    assert wheel.name == f"accelshard-{VERSION}-py3-none-any.whl"
    main = "import sys; sys.path.insert(0, sys.argv.pop(1)); from accelshard import cli"
    result = machine.call(sys.executable, "-c", f"{main}; cli.main(['--version'])", wheel)
    assert result.stdout == f"accelshard {VERSION}\n", result.stderr


def integrity(path):
    return "sha256-" + base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()


def publish(downloads, registry):
    """Adds an entry as Publish to BCR does. Gives the folder of the archive's content."""
    template = json.loads((ROOT / ".bcr/source.template.json").read_text())
    source = {key: value.format(**PLACEHOLDERS) for key, value in template.items()}
    archive = downloads / source["url"].rpartition("/")[2]
    with tarfile.open(archive) as members:
        members.extractall(downloads)
    content = downloads / source["strip_prefix"]

    unstamped = (content / "MODULE.bazel").read_text()
    call = 'module(name = "accelshard"'
    stamped = unstamped.replace(f"{call})", f'{call},\n    version = "{VERSION}",\n)')
    assert stamped != unstamped, "MODULE.bazel should state a name and no version"
    lines = [text.splitlines(keepends=True) for text in (unstamped, stamped)]
    patch = downloads / "version.patch"
    patch.write_text("".join(difflib.unified_diff(*lines, "a/MODULE.bazel", "b/MODULE.bazel")))

    entry = registry / "modules/accelshard" / VERSION
    (entry / "patches").mkdir(parents=True)
    shutil.copy(patch, entry / "patches")
    source["integrity"] = integrity(archive)
    source |= {"patches": {patch.name: integrity(patch)}, "patch_strip": 1}
    (entry / "source.json").write_text(json.dumps(source))
    for folder in (entry, downloads):  # from Bazel 8 on, this is downloaded too
        (folder / "MODULE.bazel").write_text(stamped)
    metadata = json.loads((ROOT / ".bcr/metadata.template.json").read_text())
    (entry.parent / "metadata.json").write_text(json.dumps(metadata | {"versions": [VERSION]}))
    return content


@pytest.mark.every_bazel
def test_the_presubmit_passes_on_the_registrys_entry(workspace, machine, release, bazel_version):
    presubmit = yaml.safe_load((ROOT / ".bcr/presubmit.yml").read_text())
    test_module = presubmit["bcr_test_module"]
    for part in (presubmit, test_module):
        assert f"{bazel_version.partition('.')[0]}.x" in part["matrix"]["bazel"]
    make_archive, _ = checklist_commands()
    downloads, registry = release(make_archive), machine.folder / "registry"
    content = publish(downloads, registry)

    shutil.copytree(content / test_module["module_path"], workspace.path, dirs_exist_ok=True)
    machine.write("MODULE.bazel", f'bazel_dep(name = "accelshard", version = "{VERSION}")')
    # Downloads are off, so Bazel takes each file from `distdir`, if its name and checksum match.
    machine.write(
        ".bazelrc",
        f"""
        common --registry=file://{registry} --distdir={downloads} --repository_cache=
        test --test_env=ACCELSHARD_STATE_DIR={machine.state}
        """,
    )
    machine.env["PATH"] = "/usr/bin:/bin"  # the registry's machines have no accelshard

    [build] = presubmit["tasks"].values()
    built = workspace.bazel("build", *build["build_targets"])
    assert built.status == 0, built.output
    [test] = test_module["tasks"].values()
    passed = workspace.passes(*test["test_flags"], *test["test_targets"])
    assert {f"//:{name}" for name in passed} == set(test["test_targets"])
    version = workspace.bazel("run", "@accelshard", "--", "--version")
    assert f"accelshard {VERSION}\n" in version.output
