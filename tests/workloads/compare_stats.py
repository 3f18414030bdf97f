"""compare_stats.py CPROFILE OURS: fails where two pstats files of counted.py differ. Prints how many agree."""

import pstats
import sys


def read(path):
    def label(function):
        file, line, name = function
        return file.rsplit("/")[-1], line, name.rsplit(".")[-1]

    stats = pstats.Stats(path).stats
    return {
        label(function): (primitive, calls, {label(caller): edge[:2] for caller, edge in callers.items()})
        for function, (primitive, calls, _, _, callers) in stats.items()
    }


theirs, ours = map(read, sys.argv[1:])
shared = [label for label in theirs if label[0] in ("counted.py", "difflib.py") and label[2] != "work"]
for label in shared:
    assert theirs[label] == ours.get(label), (label, theirs[label], ours.get(label))
print(len(shared))
