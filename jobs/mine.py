"""`revise-vqatd mine`, as an entry point for `ray job submit`."""

import sys

from revise_vqatd.cli.main import main

main(["mine", *sys.argv[1:]])
