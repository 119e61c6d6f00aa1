"""`ddprepro check`: record/ records a user's job, rules/ find problems in the recording, and analysis reports them."""
