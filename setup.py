"""The package list, which has to be computed: `kernels/` and `csrc/` lie outside `klink_fast/`."""

from setuptools import find_packages, setup

OUTSIDE = {"klink_fast.kernels": "kernels", "klink_fast.csrc": "csrc"}

setup(
    packages=sorted({*find_packages(include=["klink_fast*"]), *OUTSIDE}),
    package_dir=OUTSIDE,
    package_data={
        "": ["py.typed", "*.xz", "*.toml", "*.json", "*.csv", "*.html", "*.md"],
        "klink_fast.csrc": ["*.cpp", "*.cu", "*.h", "*.cuh"],
    },
)
