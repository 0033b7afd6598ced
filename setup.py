"""The package list, which has to be computed, and the pooling extension's optional early build.

`KLINK_FAST_BUILD="cpu sm_90" pip wheel --no-build-isolation --no-deps .` makes a wheel for machines
with no compiler. Without that variable the wheel is pure, and torch is not imported.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# These two lie outside `klink_fast/`.
OUTSIDE = {"klink_fast.kernels": "kernels", "klink_fast.csrc": "csrc"}
TARGETS = os.environ.get("KLINK_FAST_BUILD", "").replace(",", " ").split()


class BuildAhead(build_ext):
    """Builds as the library does on first use, but into the package."""

    def run(self) -> None:
        if not find_spec("torch"):
            sys.exit("KLINK_FAST_BUILD needs torch: install it, and pass --no-build-isolation.")
        sys.path.insert(0, str(Path(__file__).parent))
        from klink_fast.errors import KLinkError
        from klink_fast.ops.extension import SOURCES, build

        in_place = self.inplace or self.editable_mode
        for target in TARGETS:
            try:
                build(target, SOURCES if in_place else Path(self.build_lib, "klink_fast", "csrc"))
            except KLinkError as error:
                sys.exit(f"The pooling extension cannot be built for {target}: {error}")


setup(
    packages=sorted({*find_packages(include=["klink_fast*"]), *OUTSIDE}),
    package_dir=OUTSIDE,
    package_data={
        "": ["py.typed", "*.xz", "*.toml", "*.json", "*.csv", "*.html", "*.md"],
        "klink_fast.csrc": ["*.cpp", "*.cu", "*.h", "*.cuh"],
    },
    # Declaring an extension runs `BuildAhead`, and tags the wheel with its platform.
    ext_modules=[Extension("klink_fast.csrc.pooling", [], optional=True)] if TARGETS else [],
    cmdclass={"build_ext": BuildAhead},
)
