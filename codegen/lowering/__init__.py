"""The passes that bring one site closer to C, before and after it is scheduled."""
