"""The data that is collected from a job: logged events, processes, rank states, and the Recording that holds them."""
