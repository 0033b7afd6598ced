"""Benchmarks of the library against `klink_fast.reference`.

`suites` lists rows, `runner` measures them in a worker process, and `results` keeps and tabulates
them. Nothing is imported here, since a timed process should load only what its own side needs.
"""
