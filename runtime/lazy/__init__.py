"""Array operations that are recorded when called, and run fused when a value is needed."""
