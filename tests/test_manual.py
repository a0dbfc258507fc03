"""The manual agrees with the macros, the options, the variables, the JSON and its own headings."""

import ast
import json
import re
from itertools import chain

import click
import pytest

from accelshard import pytest_plugin
from accelshard.cli import accelshard
from accelshard.results import history
from accelshard.results.omissions import Listed
from accelshard.wrapper.settings import SETTING_VARIABLES, variable_for

from support.machine import ROOT
from support.past import NOON, append, record, report

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("benchmarks/*.md")]
REFERENCE = ROOT / "docs/reference.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

PLUGIN = "the pytest plugin"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`([^`]+)`")
OPTION = re.compile(r"(?:^|[ \[])(--[a-z][\w-]*|-[a-z]\b)")
VARIABLE = re.compile(r"\bACCELSHARD_[A-Z_]*[A-Z]\b")
# By these, accelshard's processes talk to each other.
PRIVATE_VARIABLES = {
    f"ACCELSHARD_{name}"
    for name in ("CALLS_BAZEL", "CONFIG", "FOLDER", "LEASE", "PYTEST", "RULES", "SUITE")
}


def prose_of(page):
    return FENCED.sub("", page.read_text())


def code_in(page):
    """Each line of a shell example, and each span of inline code."""
    lines = []
    for language, block in FENCED.findall(page.read_text()):
        block_lines = block.replace("\\\n", " ").splitlines()
        if language == "console":  # the other lines are output
            block_lines = [line for line in block_lines if line.startswith("$ ")]
        if language != "text":
            lines += block_lines
    return lines + [span.replace("\n", " ") for span in INLINE_CODE.findall(prose_of(page))]


def section_of(page, heading):
    return page.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]


def rows_under(heading):
    """The cells of the reference's tables in that section, but for their headings."""
    rows = re.findall(r"^\| (\[?`.*) \|$", section_of(REFERENCE, heading), re.MULTILINE)
    return [row.split(" | ") for row in rows]


@pytest.mark.parametrize(
    ("macro", "file"),
    [("accelerator_test", "accelerator_test.bzl"), ("accelerator_attrs", "need.bzl")],
)
def test_the_manual_has_each_macros_signature(macro, file):
    module = ast.parse((ROOT / "bazel/private" / file).read_text())  # Starlark parses as Python
    [real] = [node for node in module.body if getattr(node, "name", "") == macro]
    blocks = FENCED.findall(section_of(ROOT / "docs/bazel.md", macro))
    [signature] = [block for _, block in blocks if block.startswith(macro)]
    [shown] = ast.parse(f"def {signature.strip()}: pass").body
    assert ast.unparse(shown.args) == ast.unparse(real.args)


def anchors_of(page):
    """As GitHub makes them: a repeated heading gains -1, then -2."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        first = re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        numbered = (f"{first}-{number}" for number in range(1, len(anchors) + 1))
        anchors.append(next(each for each in (first, *numbered) if each not in anchors))
    return anchors


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_page
def test_every_relative_link_resolves(page):
    prose = INLINE_CODE.sub("code", prose_of(page))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r'(?:src|href)="(.+?)"', prose)
    relative = [link for link in links if not re.match(r"\w+:", link)]
    assert [link for link in relative if not resolves(link, page)] == []


def options_by_owner():
    """For each command, and for the pytest plugin: every spelling of its options."""
    context = click.Context(accelshard)
    options = {}
    for name in accelshard.list_commands(context):
        parameters = accelshard.get_command(context, name).params
        options[name] = {
            spelling
            for each in parameters
            if isinstance(each, click.Option)
            for spelling in each.opts + each.secondary_opts
        }
    parser = pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser)
    group = parser.getgroup("accelshard")
    options[PLUGIN] = set(chain.from_iterable(option.names() for option in group.options))
    return options


def test_the_reference_gives_each_command_its_own_options():
    listed = {
        INLINE_CODE.search(command)[1]: set(options.strip("`").split())
        for command, options in rows_under("Commands")
    }
    [of_plugin] = re.findall(r"plugin adds\s+`(.+?)`", section_of(REFERENCE, "Commands"), re.DOTALL)
    assert listed | {PLUGIN: set(of_plugin.split())} == options_by_owner()


def variables_in_the_code():
    """Those that it spells out, and those that it makes from the name of a setting."""
    paths = [*ROOT.glob("accelshard/**/*.py"), *ROOT.glob("bazel/**/*.bzl")]
    source = "".join(path.read_text() for path in paths)
    settings = re.findall(r'(?<![\w.])(?:variable_for|is_on)\("([\w-]+)"', source)
    spelt = VARIABLE.findall(" ".join([source, *SETTING_VARIABLES]))
    return {*spelt, *map(variable_for, settings)}


def test_the_reference_pairs_each_option_with_its_variable():
    rows = [[cell.strip("`") for cell in row] for row in rows_under("Run options")]
    listed = {row[0]: row[1] for row in rows if row[0].startswith("--")}
    options = set().union(*options_by_owner().values())
    candidates = {option: variable_for(option.removeprefix("--")) for option in options}
    public = variables_in_the_code() - PRIVATE_VARIABLES
    assert listed == {option: name for option, name in candidates.items() if name in public}


def test_the_manual_has_every_public_variable_and_none_that_the_code_lacks():
    mentioned = {name for page in PAGES for name in VARIABLE.findall(page.read_text())}
    assert mentioned - PRIVATE_VARIABLES == variables_in_the_code() - PRIVATE_VARIABLES


def test_the_reference_has_the_keys_of_each_json_document(machine):
    machine.simulate("1xh100")
    machine.write("accelshard.toml", '[[exclude]]\ncases = ["A.b"]\nreason = "it hangs"')
    machine.write("test_one.py", "def test_one(): pass")
    documents = {
        "devices": machine.ok("devices", "--json"),
        "exclusions": machine.ok("exclusions", "--json"),
        "plan": machine.ok("plan", "--json", "pytest"),
    }
    machine.hold("--exclusive")
    machine.request().queued()
    documents["status"] = machine.ok("status", "--json")
    real = {
        (command, name): set(items[0])
        for command, text in documents.items()
        for name, items in json.loads(text).items()
        if name != "version"
    }
    listed = {
        (command.strip("`"), name): set(INLINE_CODE.findall(keys))
        for command, names, keys in rows_under("JSON")
        for name in INLINE_CODE.findall(names)
    }
    assert listed == real


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_the_reports_page_has_the_keys_of_its_json(machine):
    times = {"started": NOON, "ended": NOON + 1}
    record(machine, "t", 0, 1, name="l")
    append(
        machine,
        history.PastCases(lease="l", count=1, notable=(history.PastCase(test="t").encode(),)),
        history.PastWait(**times),
        history.PastRun(status=0, left_out=(Listed(count=1).encode(),), run="r", **times),
    )
    section = prose_of(ROOT / "docs/report.md").partition("\n## JSON\n")[2]
    assert set(INLINE_CODE.findall(section)) - {"--format json"} == keys_in(report(machine))


def is_passed_on(command, option):
    """Whether it may be pytest's or Bazel's. Bazel joins an option's words with _, never -."""
    return command == "pytest" or (command == "bazel" and "-" not in option.lstrip("-"))


def options_given_in(code, commands):
    """Each option that the code gives to a command of ours or to the plugin, with that owner."""
    # Prose may leave out the word `accelshard`.
    command = rf"(?:^|accelshard (?:-- )?)({'|'.join(commands)})(?= )"
    its_arguments = r"(?=(.*?)(?: -- | \| | # |[;&)]|$))"
    without_quotes = re.sub(r"'[^']*'", "", code)
    # `plan` takes the options of the command after it.
    plain = re.sub(r"(?<=accelshard )plan (--json )?(?=bazel|pytest)", "", without_quotes)
    for name, arguments in re.findall(command + its_arguments, plain):
        given = OPTION.findall(arguments)
        yield from ((name, option) for option in given if not is_passed_on(name, option))
    for option in OPTION.findall(code):
        if option.startswith("--accelshard"):
            yield PLUGIN, option


@each_page
def test_every_option_in_an_example_exists(page):
    known = {owner: {"--help", *options} for owner, options in options_by_owner().items()}
    given = [pair for code in code_in(page) for pair in options_given_in(code, known)]
    assert [(owner, option) for owner, option in given if option not in known[owner]] == []
