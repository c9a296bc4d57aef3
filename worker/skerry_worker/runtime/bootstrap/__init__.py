"""Turns a plan into a device and process groups. Only this package picks the backend."""
