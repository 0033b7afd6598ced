"""Readers and descriptions of data sets."""
