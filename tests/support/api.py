"""A REST client for tests that run in this process."""

import json

from django.core.files.uploadedfile import SimpleUploadedFile
from rest_framework.test import APIClient


class Api(APIClient):
    """Takes paths within /api/v1/, and sends JSON."""

    default_format = "json"

    def generic(self, method, path, *args, **kwargs):
        return super().generic(
            method, path if path.startswith(("/", "http")) else f"/api/v1/{path}", *args, **kwargs
        )

    def _encode_data(self, data, format=None, content_type=None):
        if data is None or format or content_type:
            return super()._encode_data(data, format, content_type)
        return json.dumps(data).encode(), "application/json"

    def create(self, path, **body):
        response = self.post(path, body)
        assert response.status_code == 201, response.content
        return response.json()

    def results(self, path, **filters):
        response = self.get(path, filters)
        assert response.status_code == 200, response.content
        return response.json()["results"]

    def upload(self, content, filename="rows.csv", **fields):
        body = {"name": "rows", "file": SimpleUploadedFile(filename, content), **fields}
        return self.post("datasets/", body, format="multipart")
