"""Each of these modules parses one kind of message from a window of a log."""
