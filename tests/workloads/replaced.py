"""Makes, runs and drops 60 functions, alike but for their name or file. Prints the addresses used."""

import gc
import json

from burning import burn

addresses = set()
for index in range(30):
    for name, file in (f"made_{index:02}", "same.py"), ("same", f"made_{index:02}.py"):
        scope = {"burn": burn}
        exec(compile(f"def {name}():\n    burn(0.012)", file, "exec"), scope)
        addresses.add(id(scope[name].__code__))
        scope[name]()
        scope.clear()
        gc.collect()
print(json.dumps({"addresses": len(addresses)}))
