"""Runs many cases: in which order, how many in parallel, in which CI shard and on which torch version."""
