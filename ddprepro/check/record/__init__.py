"""Making a Recording: by running a command under the probe, by attaching to a running job, or by reading dumps."""
