"""Starting processes on this machine: their environment, their signals, and the machine's limits."""
