"""Decides on which devices a script runs, builds its command line, and starts it cold or warm."""
