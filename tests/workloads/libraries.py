"""libraries.py data|torch: imports libraries with large unwind tables, and works in them for a while."""

import sys
from time import thread_time


def data():
    import numba
    import pandas
    import polars
    import pydantic
    import sklearn.ensemble

    class Model(pydantic.BaseModel):
        names: list

    def work():
        frame = pandas.DataFrame({"x": range(1000), "y": [0, 1] * 500})
        sklearn.ensemble.RandomForestClassifier(5).fit(frame[["x"]], frame["y"])
        polars.DataFrame({"x": range(100_000)}).sort("x", descending=True)
        numba.njit(lambda x: x + 1)(1)
        Model.model_validate_json('{"names": ["x", "y"]}')

    return work


def torch():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def work():
        model(torch.randn(64, 256)).sum().backward()
        optimizer.step()

    return work


work = globals()[sys.argv[1]]()
end = thread_time() + 4
while thread_time() < end:
    work()
