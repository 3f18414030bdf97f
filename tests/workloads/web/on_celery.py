"""A worker that takes its own tasks from a broker in memory."""

import clock
from celery import Celery
from celery.contrib.testing.worker import start_worker

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}


@app.task
def plain():
    clock.compute()


@app.task(bind=True, autoretry_for=(OSError,))
def retried(self):
    clock.compute()


with start_worker(app, perform_ping_check=False):
    for result in [task.delay() for task in (plain, retried) for _ in range(15)]:
        result.get(interval=0.01)
