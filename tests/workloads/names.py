"""names.py FOLDER NAME...: defines and runs a function of each name, in a module in that folder.

Prints the time that each took.
"""

import json
import runpy
import sys
from pathlib import Path

from burning import burn

module = Path(sys.argv[1], "модуль.py")
module.parent.mkdir(exist_ok=True)
source = "".join(f"def {name}():\n    return burn(0.4)\ntimes.append({name}())\n" for name in sys.argv[2:])
module.write_text(source, encoding="utf-8")
print(json.dumps(runpy.run_path(str(module), {"burn": burn, "times": []})["times"]))
