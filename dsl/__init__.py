"""What a program means. Nothing here knows a device."""
