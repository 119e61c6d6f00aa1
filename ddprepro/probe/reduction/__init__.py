"""What `reduce` needs to know from inside a job: which source files ran, and what their expressions gave."""
