"""Reports as data: their model, reading and merging them, and the stored measurements."""
