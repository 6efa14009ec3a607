"""Generic views for any app's records."""

from typing import Any, ClassVar

from django.db.models import Model, QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import generics
from rest_framework.exceptions import NotFound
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


def routes_of(viewsets: dict[str, type[ViewSetMixin]]) -> list[Any]:
    """The routes of each viewset, below its prefix."""
    router = SimpleRouter(use_regex_path=False)
    for prefix, viewset in viewsets.items():
        router.register(prefix, viewset)
    return router.urls
