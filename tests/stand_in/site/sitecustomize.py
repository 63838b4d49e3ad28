"""Python imports this at start-up, where `machines.environment` has put it on the path."""

import json
import os

from tests.stand_in.machines import install

install(**json.loads(os.environ["STAND_IN_MACHINE"]))
