"""These observers record which samples each rank trains on, and the state of its random number generators."""
