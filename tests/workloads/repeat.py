"""repeat.py SECONDS COMMAND...: runs it again and again, until the runs have used that much CPU time."""

import os
import sys

while os.times().children_user + os.times().children_system < float(sys.argv[1]):
    assert os.waitpid(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)[1] == 0
