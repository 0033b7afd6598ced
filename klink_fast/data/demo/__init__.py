"""The small real data set that the demo trains on."""
