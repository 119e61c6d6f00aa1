"""This machine, and the processes started on it."""
