"""Reduces a failing command to a small case. See docs/reduce.md."""
