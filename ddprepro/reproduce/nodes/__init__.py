"""Runs whose ranks are on several hosts."""
