"""brief.py COUNT AT_ONCE COMMAND...: runs it that often, and prints the CPU time of all, this process included."""

import json
import os
import resource
import sys

count, at_once = map(int, sys.argv[1:3])
for started in range(count + at_once):
    if started >= at_once:
        assert os.wait()[1] == 0
    if started < count:
        command = [word.replace("@", str(started)) for word in sys.argv[3:]]
        os.posix_spawnp(command[0], command, os.environ)
usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
print(json.dumps({"total": sum(usage.ru_utime + usage.ru_stime for usage in usages)}))
