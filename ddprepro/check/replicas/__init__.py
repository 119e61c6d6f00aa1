"""These modules compare the ranks' replicas of a model, and find the step and the cause of a divergence."""
