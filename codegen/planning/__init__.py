"""From a kernel to a plan: a host program, and the sites of device work that it launches."""
