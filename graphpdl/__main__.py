"""`python -m graphpdl` is the `graphpdl` command."""

from graphpdl.cli import main

if __name__ == "__main__":
    main()
