"""These observers record what a process sends to the processes that it starts, and where its workers are."""
