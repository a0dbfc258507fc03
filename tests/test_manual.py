"""The manual agrees with the macro, with the commands' options, and with its own headings."""

import ast
import re
from itertools import chain

import click
import pytest

from accelshard import pytest_plugin
from accelshard.cli import accelshard

from support.machine import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

PLUGIN = "the pytest plugin"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`([^`]+)`")
OPTION = re.compile(r"(?:^|[ \[])(--[a-z][\w-]*|-[a-z]\b)")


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


def defaults_of(function, file):
    """By argument, as the manual writes them. Starlark parses as Python."""
    source = (ROOT / "bazel/private" / file).read_text()
    module = ast.parse(source)
    [macro] = [node for node in module.body if getattr(node, "name", "") == function]
    names = [argument.arg for argument in macro.args.args]
    defaults = [f"`{ast.get_source_segment(source, value)}`" for value in macro.args.defaults]
    required = ["required"] * (len(names) - len(defaults))
    rest = [(f"**{macro.args.kwarg.arg}", "")] if macro.args.kwarg else []
    return [*zip(names, required + defaults, strict=True), *rest]


def rows_under(heading):
    after_heading = prose_of(ROOT / "docs/bazel.md").partition(f"\n### {heading}\n")[2]
    section = after_heading.partition("\n#")[0]
    return re.findall(r"^\| `(.+?)` \| *(.*?) *\|", section, re.MULTILINE)


def test_the_macros_table_has_its_arguments_and_defaults():
    assert rows_under("accelerator_test") == defaults_of("accelerator_test", "accelerator_test.bzl")


def test_accelerator_attrs_takes_the_macros_need_and_the_two_attributes():
    own = set(defaults_of("accelerator_attrs", "need.bzl")) - set(rows_under("accelerator_test"))
    assert own == {("env", "`None`"), ("tags", "`None`")}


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
    """For each command, and for the pytest plugin: each option's spellings, as -o and --output."""
    context = click.Context(accelshard)
    options = {}
    for name in accelshard.list_commands(context):
        parameters = accelshard.get_command(context, name).params
        options[name] = [each.opts for each in parameters if isinstance(each, click.Option)]
    parser = pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser)
    options[PLUGIN] = [option.names() for option in parser.getgroup("accelshard").options]
    return options


def spellings_by_owner():
    return {
        owner: {"--help", *chain.from_iterable(options)}
        for owner, options in options_by_owner().items()
    }


def test_every_option_is_in_the_manual():
    mentioned = {word for page in PAGES for code in code_in(page) for word in OPTION.findall(code)}
    missing = [
        (owner, spellings)
        for owner, options in options_by_owner().items()
        for spellings in options
        if mentioned.isdisjoint(spellings)
    ]
    assert missing == []


def is_passed_on(command, option):
    """Whether it may be pytest's or Bazel's. Bazel joins an option's words with _, never -."""
    return command == "pytest" or (command == "bazel" and "-" not in option.lstrip("-"))


def options_given_in(code, commands):
    """Each option that the code gives to a command of ours or to the plugin, with that owner."""
    # The reference's table leaves out the word `accelshard`.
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
    known = spellings_by_owner()
    given = [pair for code in code_in(page) for pair in options_given_in(code, known)]
    assert [(owner, option) for owner, option in given if option not in known[owner]] == []


def test_every_option_in_the_references_tables_exists():
    listed = re.findall(r"^\| `(--[\w-]+)", prose_of(ROOT / "docs/reference.md"), re.MULTILINE)
    assert listed
    assert set(listed) <= set().union(*spellings_by_owner().values())
