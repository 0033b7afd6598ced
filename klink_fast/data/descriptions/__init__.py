"""Descriptions of public data sets, one TOML file each."""
