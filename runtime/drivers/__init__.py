"""One backend for each kind of device, and the disk cache of their binaries."""
