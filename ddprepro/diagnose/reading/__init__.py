"""These modules open logs, and select and normalize the parts that may hold an error."""
