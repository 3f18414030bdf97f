"""compare_stats.py CPROFILE OURS: fails where two pstats files of counted.py differ. Prints how many agree."""

import pstats
import sys

inexact = set()


def read(path):
    def label(function):
        file, line, name = function
        if file == "~":
            inexact.update([name.split(" [")[0]] * name.endswith(" [inexact]"))
            return file, line, name.split(" [")[0]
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
# The interpreter's start calls builtins too, before cProfile is on.
for builtin in (label for label in theirs if label[0] == "~" and "_lsprof" not in label[2]):
    callers = {caller: edge for caller, edge in theirs[builtin][2].items() if caller in shared}
    if callers and builtin[2] not in inexact:
        assert callers.items() <= ours.get(builtin, (0, 0, {}))[2].items(), (
            builtin,
            callers,
            ours.get(builtin),
        )
        shared.append(builtin)
print(len(shared))
