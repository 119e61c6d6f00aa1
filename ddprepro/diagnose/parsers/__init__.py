"""Each of these modules parses one type of message, such as exceptions or NCCL warnings, from a window of a log."""
