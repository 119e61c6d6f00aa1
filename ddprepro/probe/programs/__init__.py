"""Programs that the harness starts: the keeper, the escort, the warm server, and their like."""
