"""These modules compare the samples that the ranks trained on."""
