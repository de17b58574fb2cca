"""What is done with arrays besides calling kernels: copies, exchange, streams and replay."""
