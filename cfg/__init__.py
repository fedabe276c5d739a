"""Network descriptions and class names, installed as darkpy.cfg."""
