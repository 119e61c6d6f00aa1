"""Runs the command line, for `python -m ddprepro`."""

from ddprepro.cli import main

main()
