"""These modules find the first collective mismatch, and where each rank waited when the job hung."""
