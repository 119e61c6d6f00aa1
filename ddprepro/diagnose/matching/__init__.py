"""These modules match the errors in a log against the signatures in the catalog."""
