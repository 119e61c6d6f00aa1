"""Finds the torch release in which the behaviour of a case or a command changes."""
