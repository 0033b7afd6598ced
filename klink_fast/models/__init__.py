"""Whole models. Each takes (cases, sensors, time)."""
