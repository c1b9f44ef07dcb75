"""The command line of a checkout: `python run.py --help`."""

from adapterbench.cli import main

if __name__ == "__main__":
    main()
