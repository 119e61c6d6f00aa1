"""Running many cases: order, parallelism, shards and versions."""
