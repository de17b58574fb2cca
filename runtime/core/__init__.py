"""Arrays, their memory, and the queues that order work on it."""
