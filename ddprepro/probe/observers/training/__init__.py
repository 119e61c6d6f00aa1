"""These modules track the trained models and their optimizer steps, for the other observers."""
