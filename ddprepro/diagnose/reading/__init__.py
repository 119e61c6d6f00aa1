"""These modules open logs, and select and normalise the parts that may hold an error."""
