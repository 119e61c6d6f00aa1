"""A user's own job: record/ makes a Recording of it, rules/ find faults in that, and analysis makes the report."""
