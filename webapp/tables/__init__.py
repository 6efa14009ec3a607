"""Reads an uploaded dataset file into rows of JSON values, or says why it cannot."""

from webapp.tables.read import read_table
from webapp.tables.table import MAX_BYTES, MAX_ROWS, Table

__all__ = ["MAX_BYTES", "MAX_ROWS", "Table", "read_table"]
