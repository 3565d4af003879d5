"""The command line. It only parses and prints; each verb imports its work when it runs."""

import io
import logging
import sys

import typer

from embedkit.cli.verbs import VERBS, printable
from embedkit.errors import EmbedkitError


def make_app(verb: str | None) -> typer.Typer:
    """Build the Typer application.

    Args:
        verb: The command being run, if any. Only it gets its options, since reading them imports its code.
    """
    app = typer.Typer(
        help="Run a backbone once, then repair a classifier's minority groups on the cached features.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, described in VERBS.items():
        app.command(name, help=described.summary)(described.command() if name == verb else lambda: None)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An expected error is printed without a traceback, and exits with status 1.

    Args:
        arguments: The words after `embedkit`. By default, those of `sys.argv`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot encode must not cause a crash.
        sys.stdout.reconfigure(errors="replace")
    log, handler = logging.getLogger("embedkit"), logging.StreamHandler(_Stderr())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        words = sys.argv[1:] if arguments is None else arguments
        make_app(next((word for word in words if word in VERBS), None))(words, prog_name="embedkit")
    except (EmbedkitError, OSError, MemoryError) as error:
        print(printable(f"Error: {str(error) or 'out of memory'}"), file=sys.stderr)
        sys.exit(1)
    finally:
        log.removeHandler(handler)


class _Stderr:
    """Writes to the current `sys.stderr`, which a progress bar replaces in order to print messages above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(printable(text))

    def flush(self) -> None:
        sys.stderr.flush()
