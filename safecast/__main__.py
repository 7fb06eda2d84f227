import sys

from safecast.cli import main

sys.exit(main())
