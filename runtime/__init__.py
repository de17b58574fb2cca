"""Makes a launch plan run: devices, memory, arguments and the compile cache."""
