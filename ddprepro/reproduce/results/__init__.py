"""The data model of run reports, and code that reads, merges and compares them."""
