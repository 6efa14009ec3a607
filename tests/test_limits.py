"""docs/limits.md states the code's own numbers."""

import re
from pathlib import Path

from coppice import files
from rollouts.chat import json_values, stop_strings
from rollouts.engines.base import Sampling
from rollouts.gateway import routes
from rollouts.images import image
from rollouts.modeling import limits
from rollouts.prompts import template_host, templates
from rollouts.sandbox import archives, building, codebase
from trainer.config import RunConfig
from trainer.config.run import MAX_ROLLOUTS_IN_FLIGHT
from trainer.config.sections import EvalSettings, LoraConfig
from webapp import errors, records, settings
from webapp.accounts import services, signing_in
from webapp.api import json_bodies, paging
from webapp.claims import api as claims
from webapp.claims import relay
from webapp.curation import saved_searches
from webapp.execution import log_file
from webapp.execution.kinds import hub_import
from webapp.housekeeping import kinds
from webapp.launching import run_files
from webapp.run_files import grids, run_file, secrets, yaml_file
from webapp.runs import consumers, feed
from webapp.runs import table as run_table
from webapp.tables import images as table_images
from webapp.tables import parquet_process, table, upload, workbook

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "minutes": 60}


def stated():
    """The numbers in each row's second cell, in bytes and seconds."""
    rows = re.findall(r"^\| (.+?) \| (\d.*?) \|", PAGE.read_text(), re.MULTILINE)
    return {
        what: [
            int(digits.replace(",", "")) * UNITS.get(unit, 1)
            for digits, unit in re.findall(r"(\d[\d,]*) ?(\w*)", cell)
        ]
        for what, cell in rows
    }


def maximum(schema, name):
    return [bound.le for bound in schema.model_fields[name].metadata if hasattr(bound, "le")]


def test_the_page_states_the_limits_of_the_code():
    window = signing_in.WINDOW.total_seconds()
    run_settings = ("steps", "groups_per_step", "group_size", "max_staleness", "collectors")
    assert stated() == {
        "A request's body": [settings.DATA_UPLOAD_MAX_MEMORY_SIZE],
        "An attempt's log": [log_file.MAX_CHARS >> 20],
        "A request to the gateway": [routes.MAX_BODY_BYTES, routes.MAX_IMAGES],
        "An image": [image.MAX_IMAGE_BYTES, image.MAX_IMAGE_PIXELS],
        "A sweep": [grids.MAX_RUNS, grids.MAX_SETTINGS],
        "Encoded images kept in memory": [limits.IMAGE_CACHE_BYTES],
        "A claim's `info`; its `turn_rewards`": [claims.MAX_INFO_BYTES, claims.MAX_TURNS],
        "An external agent's model call": [relay.CALL_SECONDS],
        "Stop sequences of a request": [stop_strings.MAX_STOP_STRINGS, stop_strings.MAX_STOP_CHARACTERS],
        "Nesting of JSON": [*{json_bodies.MAX_DEPTH, table.MAX_DEPTH, json_values.MAX_DEPTH}],
        "Requests of one user": [settings.REQUESTS_PER_MINUTE],
        "Failed sign-ins for a name from one address": [signing_in.PER_NAME_AND_PLACE, window],
        "Failed sign-ins from one address": [signing_in.PER_ADDRESS, window],
        "Failed sign-ins for a name": [signing_in.PER_NAME, window],
        "A token's life": [services.MAX_TOKEN_DAYS],
        "Results on a page": [paging.Paging.max_page_size],
        "A record's tags; its notes": [records.MAX_TAGS, records.MAX_TAG_LENGTH, records.MAX_NOTES_LENGTH],
        "Records that one request edits or deletes": [kinds.MAX_CHOSEN],
        "Columns and filters of the table of runs": [run_table.MAX_COLUMNS, run_table.MAX_CONDITIONS],
        "A name": [errors.MAX_NAME_LENGTH],
        "A run file that is pasted or posted": [run_files.MAX_BYTES, run_files.MAX_VALUES],
        "A run file for `coppice run`": [yaml_file.MAX_VALUES],
        "A file": [table.MAX_BYTES],
        "A zip archive of images": [upload.MAX_ARCHIVE_FILES, archives.MAX_UNPACKED_BYTES],
        "Checking a dataset's images": [table_images.MAX_IMAGE_SECONDS],
        "A workbook, once unpacked": [workbook.MAX_UNPACKED_BYTES],
        "Rows": [table.MAX_ROWS],
        "Columns": [table.MAX_COLUMNS],
        "Values": [table.MAX_VALUES],
        "Text of all rows": [table.MAX_CHARACTERS],
        "Reading Parquet": [parquet_process.MAX_SECONDS, parquet_process.MAX_MEMORY_BYTES],
        "Matches of a search that is saved as demonstrations": [saved_searches.MAX_ROLLOUTS],
        "A hub file of which only the first rows are read": [hub_import.MAX_DOWNLOAD_BYTES],
        "A prompt's template": [templates.MAX_TEMPLATE_CHARACTERS],
        "A template's output": [template_host.MAX_OUTPUT_CHARACTERS],
        "Rendering a template": [template_host.MAX_CPU_SECONDS, template_host.MAX_MEMORY_BYTES],
        "Secrets": [secrets.MAX_SECRETS, secrets.MAX_SECRET_BYTES],
        "Text `files` in a definition": [codebase.MAX_TEXTS, codebase.MAX_FILES_CHARS],
        "Uploaded `files`, compressed": [*{table.MAX_BYTES, files.MAX_BYTES}],
        "Uploaded `files`, unpacked": [*{archives.MAX_UNPACKED_BYTES, files.MAX_UNPACKED_BYTES}],
        "Uploaded `files`, in number": [*{archives.MAX_FILES, files.MAX_FILES}],
        "An uploaded file's path": [archives.MAX_DEPTH, archives.MAX_NAME_BYTES],
        "Installing a project's packages": [building.BUILD_SECONDS],
        **{f"`{name}`": maximum(RunConfig, name) for name in run_settings},
        "Rollouts in flight": [MAX_ROLLOUTS_IN_FLIGHT],
        "`sampling.max_tokens`": maximum(Sampling, "max_tokens"),
        "`lora.rank`": maximum(LoraConfig, "rank"),
        "`eval.samples`": maximum(EvalSettings, "samples"),
        "Environments in a run": [run_file.MAX_ENVIRONMENTS],
        "Recent events kept in memory for a run": [feed.RECENT],
        "A viewer's pause in reading": [consumers.MAX_SEND_SECONDS],
    }
