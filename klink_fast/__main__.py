"""`python -m klink_fast`, which is also what torchrun starts."""

from klink_fast.cli import main

if __name__ == "__main__":
    main()
