"""Programs that the harness starts in separate processes, such as the two supervisors and the warm server."""
