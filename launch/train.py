"""`zerotrain train` as a script, for the launchers of DeepSpeed, ColossalAI and torch."""

import sys

from zerotrain.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
