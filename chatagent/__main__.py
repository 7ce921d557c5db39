"""The entry point of `python -m chatagent`."""

from chatagent.cli import main

main()
