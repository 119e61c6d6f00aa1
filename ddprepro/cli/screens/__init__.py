"""The terminal output of each command."""
