import sys

from factorgraphs.cli import main

sys.exit(main())
