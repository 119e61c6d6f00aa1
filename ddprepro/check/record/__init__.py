"""Making a Recording: running the command under the probe, and watching it."""
