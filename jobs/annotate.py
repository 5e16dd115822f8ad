"""`revise-vqatd annotate`, as an entry point for `ray job submit`."""

import sys

from revise_vqatd.cli.main import main

main(["annotate", *sys.argv[1:]])
