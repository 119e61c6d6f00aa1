"""Where a script's ranks go, its command line, and starting it cold or warm."""
