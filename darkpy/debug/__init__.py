"""Looking inside networks and devices."""
