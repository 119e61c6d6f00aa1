"""Verdicts: pure functions of a case, an environment and evidence."""
