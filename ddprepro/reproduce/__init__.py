"""Runs the scripts of cases, gives each case a verdict, and writes the reports."""
