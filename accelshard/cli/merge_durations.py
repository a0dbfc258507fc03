"""`accelshard merge-durations`."""

from pathlib import Path

import click

from accelshard.base.errors import Error, counted, say
from accelshard.results import durations


@click.command("merge-durations")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default=durations.FILE_NAME,
    show_default=True,
    help="The durations file to update.",
)
@click.argument("sources", nargs=-1, type=click.Path(exists=True, path_type=Path))
def command(output: Path, sources: tuple[Path, ...]) -> None:
    """Merge the durations that shards recorded into one file.

    SOURCES are files, or directories to search. With none, the parts beside the output file
    are merged and then removed.

    \b
    Examples:
      accelshard merge-durations
      accelshard merge-durations bazel-testlogs/tests
    """
    if not output.name:
        raise Error("--output is empty", "give a file's name")
    cases, files = durations.merge(list(sources), output)
    say(f"merged {counted(cases, 'case')} from {counted(files, 'file')} into {output}")
