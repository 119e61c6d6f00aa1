"""Computes verdicts, as pure functions of a case, an environment and the evidence from its scripts."""
