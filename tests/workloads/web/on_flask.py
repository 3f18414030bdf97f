"""Handlers that compute, wait and block. Under gevent the wait suspends only a greenlet."""

import threading

import clock
from flask import Flask
from flask.views import MethodView

app = Flask(__name__)


@app.before_request
def audit():
    clock.compute(0.002)


@app.get("/computes")
def computes():
    with clock.timed("computes"):
        clock.compute()
    return ""


@app.get("/awaits")
def awaits():
    with clock.timed("awaits"):
        threading.Event().wait(0.3)
    return ""


@app.get("/blocks")
@clock.decorate
def blocks():
    with clock.timed("blocks"):
        clock.block()
    return ""


class Page(MethodView):
    def get(self):
        clock.compute()
        return ""


app.add_url_rule("/page", view_func=Page.as_view("page"))


@app.get("/clock")
def times():
    return clock.take()
