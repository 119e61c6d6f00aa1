"""What a job left behind, as plain data: events, processes, waits, and the Recording that holds them."""
