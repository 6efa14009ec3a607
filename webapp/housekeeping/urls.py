from django.urls import path

from webapp.housekeeping import api as rest
from webapp.housekeeping.views import records, storage

pages = [
    path("records/edit/", records.edit, name="edit"),
    path("records/delete/", records.delete, name="delete"),
    path("storage/", storage.overview, name="storage"),
    path("storage/free/", storage.free, name="storage-free"),
]
api = [
    path("records/edit/", rest.BulkEdit.as_view(), name="bulk-edit"),
    path("records/delete/", rest.BulkDelete.as_view(), name="bulk-delete"),
    path("storage/", rest.Storage.as_view(), name="storage"),
    path("storage/free/", rest.FreeSpace.as_view(), name="storage-free"),
]
