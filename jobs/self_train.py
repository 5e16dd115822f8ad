"""`revise-vqatd self-train`, as an entry point for `ray job submit`."""

import sys

from revise_vqatd.cli.main import main

main(["self-train", *sys.argv[1:]])
