"""What `import darkpy` offers. The rest of the package does the work."""
