import sys

from sweep.command import main

sys.exit(main())
