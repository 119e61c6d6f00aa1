"""Running cases: from a script's command line, through its evidence and verdict, to the reports."""
