"""Runs cases whose ranks are on several nodes (--nnodes)."""
