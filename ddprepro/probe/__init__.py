"""The probe: the code that ddprepro loads into the job's processes. It needs only Python 3.8's standard library."""
