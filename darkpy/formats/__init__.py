"""Files to plain objects and back. Nothing here knows of a device."""
