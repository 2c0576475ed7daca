"""Run the simulator on a range of seeds, or tell the story of one."""

import sys

from tests.simulator.command_line import Simulator
from tests.simulator.run import simulate

_HEADINGS = ("faults", "events", "reasons logged", "reasons confirmed")

main = Simulator("tests.simulator", __doc__, simulate, _HEADINGS).main

if __name__ == "__main__":
    sys.exit(main())
