import sys

from relume_tools._cli import main

sys.exit(main())
