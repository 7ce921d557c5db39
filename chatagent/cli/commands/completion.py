"""The `completion` command."""

from argparse import ArgumentParser, Namespace

import shtab


def handle_completion(parser: ArgumentParser, options: Namespace) -> None:
    """Print the script that completes `parser`'s commands and options in `options.shell`."""
    print(shtab.complete(parser, options.shell))
