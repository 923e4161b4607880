"""`python -m parallel_ad` is the `parallel-ad` command."""

import sys

from parallel_ad.cli import main

sys.exit(main())
