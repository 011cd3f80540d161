"""`python -m attnfast`, which is also how torchrun starts the command."""

from attnfast.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
