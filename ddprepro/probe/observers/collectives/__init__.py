"""These observers record each collective, its process group and the line that called it."""
