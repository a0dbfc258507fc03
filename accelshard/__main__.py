"""The entry point. The forms without options run once a test, so they never import click."""

import gc
import os
import sys

import accelshard


def main() -> None:
    gc.set_threshold(100_000)  # imports leave no garbage worth a test's time
    _drop_borrowed_import_paths()
    from accelshard.base.errors import FAILED, Error, say
    from accelshard.base.processes import signal

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing to tidy, so no traceback
    arguments = sys.argv[1:]
    try:
        if command := _command_without_options(arguments):
            from accelshard.wrapper import launch, run_test, settings

            environ = launch.original_environment()
            launch.exit_like(run_test(command, settings.read_settings({}, environ), environ))
        else:
            from accelshard import cli

            cli.main(arguments)
    except Error as error:
        say(str(error))
        sys.exit(error.status)
    except OSError as error:
        import errno

        if error.errno not in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENOSPC):
            raise
        say(f"{error.strerror}; raise the limits on processes, files and memory, or free some disk")
        sys.exit(FAILED)


def _command_without_options(arguments: list[str]) -> list[str]:
    if arguments[:2] == ["exec", "--"]:
        return arguments[2:]
    if arguments and "/" in arguments[0] and not arguments[0].startswith("-"):
        return arguments
    return []


def _drop_borrowed_import_paths() -> None:
    """Take the test's PYTHONPATH and working directory off sys.path: they may shadow any module."""
    entries = os.environ.get("PYTHONPATH", "").split(":")
    try:
        borrowed = {"", *map(os.path.abspath, entries)}
    except FileNotFoundError:  # the working directory was deleted
        borrowed = {"", *map(os.path.normpath, entries)}
    installed = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.path[:] = [path for path in sys.path if path not in borrowed or path.startswith(installed)]
    if home not in sys.path:
        sys.path.append(home)  # after `pip install --target`, the dependencies are there too
    accelshard.interpreter = sys.executable
    accelshard.library_path = tuple(sys.path)


if __name__ == "__main__":
    main()
