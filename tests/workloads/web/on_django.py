"""Each kind of view, for WSGI and for ASGI."""

import clock
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET


class Audit(MiddlewareMixin):
    def process_view(self, *_):
        clock.compute(0.005)


def answer():
    clock.compute()
    return HttpResponse()


@require_GET
@never_cache
@clock.decorate
def plain(request):
    return answer()


async def coroutine(request):
    return answer()


class Page(View):
    def get(self, request):
        return answer()


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=[f"{__name__}.Audit"])
urlpatterns = [path("plain", plain), path("coroutine", coroutine), path("page", Page.as_view())]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
