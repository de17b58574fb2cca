"""Generated source for people to read, as `gk dump` prints it."""
