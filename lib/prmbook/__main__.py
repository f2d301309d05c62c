import sys

from prmbook.cli import main

sys.exit(main())
