"""Generic views for any app's records, and those of the OpenAPI schema and the page that browses it."""

from typing import Any, ClassVar

from django.contrib.auth.views import redirect_to_login
from django.db.models import Model, QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.renderers import OpenApiJsonRenderer2, OpenApiYamlRenderer
from drf_spectacular.utils import extend_schema
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerView
from rest_framework import generics
from rest_framework.exceptions import NotAuthenticated, NotFound
from rest_framework.request import Request
from rest_framework.routers import SimpleRouter
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSetMixin


class ListWithin(generics.ListAPIView[Any]):
    """The records that belong to the one that the URL names: 404 if there is no such one."""

    parent: ClassVar[type[Model]]
    parent_lookup: ClassVar[str]
    ordering: ClassVar[list[str]]

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        parent = get_object_or_404(self.parent._default_manager.only("id"), pk=self.kwargs["pk"])
        return super().filter_queryset(queryset.filter(**{self.parent_lookup: parent}))


@extend_schema(exclude=True)
class UnknownRoute(APIView):
    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        raise NotFound("There is no such route. Routes end in a slash, and /api/v1/docs/ lists them.")


class SchemaView(SpectacularAPIView):
    renderer_classes = [OpenApiJsonRenderer2, OpenApiYamlRenderer]


class DocsView(SpectacularSwaggerView):
    def handle_exception(self, error: Exception) -> Any:
        if isinstance(error, NotAuthenticated) and "text/html" in self.request.headers.get("Accept", ""):
            return redirect_to_login(self.request.path)
        return super().handle_exception(error)


def routes_of(viewsets: dict[str, type[ViewSetMixin]]) -> list[Any]:
    """The routes of each viewset, below its prefix."""
    router = SimpleRouter(use_regex_path=False)
    for prefix, viewset in viewsets.items():
        router.register(prefix, viewset)
    return router.urls
