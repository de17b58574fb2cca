"""The middle end: passes that make a site faster, whichever schedule runs it."""
