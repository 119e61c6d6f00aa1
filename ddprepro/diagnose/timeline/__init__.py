"""These modules put the events of a log in order. They find each launch, how it ended, and which errors it survived."""
