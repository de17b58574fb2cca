"""Routines that `array_api` builds on. They trust their arguments, so they are not for users."""
