"""Parses the command line, and turns failures into messages and exit codes."""

import argparse
import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence

from jax_loader._base.markup import printable
from jax_loader._cli.printing import version_of

COMMANDS = ("demo", "doctor", "inspect", "check", "bench", "cache", "index")
FAILED, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return FAILED
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return PIPE_CLOSED
    except Exception as error:
        if args.traceback:
            raise
        print(f"jax-loader {args.command}: {printable(error) or type(error).__name__}", file=sys.stderr)
        return FAILED


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jax-loader",
        description="Look at, check, time, cache and index training data for JAX.",
        epilog="jax-loader COMMAND --help describes each command.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of('jax-loader')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"jax_loader._cli.{name}")
        about = module.__doc__ or ""
        summary, layout = about.partition("\n")[0], argparse.RawDescriptionHelpFormatter
        command = commands.add_parser(name, help=summary, description=about, formatter_class=layout)
        module.add_arguments(command)
        if name != "demo":
            command.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        command.add_argument("--traceback", action="store_true", help="show the Python traceback of an error")
        command.set_defaults(run=module.run)
    return parser
