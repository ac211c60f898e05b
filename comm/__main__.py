import sys

from accl.cli import main

sys.exit(main())
