"""Run the raylet's simulator on a range of seeds, or tell the story of one."""

import sys

from tests.raylet_simulator.run import simulate
from tests.simulator.command_line import Simulator

_HEADINGS = ("work", "faults", "states", "errors excused", "reasons", "messages between raylets")

main = Simulator("tests.raylet_simulator", __doc__, simulate, _HEADINGS).main

if __name__ == "__main__":
    sys.exit(main())
