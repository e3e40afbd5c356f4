"""The `describe` command."""

from functools import partial
from typing import Unpack

import pandas as pd

from wardround.api.arguments import warn_relative_image_paths
from wardround.captioning.configuration import build_report_spec
from wardround.captioning.generation import generate_reports, get_model_name
from wardround.captioning.report_table import build_report_table, check_report_columns
from wardround.captioning.server_config import ServerConfig
from wardround.data.options import DataKeywords, DataOptions, DataSource, Purpose
from wardround.data.table_io import write_table
from wardround.federation.study_builder import are_images_small
from wardround.outputs.files import check_output
from wardround.storage import PathLike
from wardround.validation.loading import load_validated_records


def describe(
    data: DataSource,
    out: PathLike | None = None,
    *,
    model: str | None = None,
    prompt: str | None = None,
    max_tokens: int | None = None,
    size: int | None = None,
    server: str | None = None,
    api_key: str | None = None,
    allow_host: str | None = None,
    timeout: float | None = None,
    overwrite: bool = False,
    **keywords: Unpack[DataKeywords],
) -> pd.DataFrame:
    """Generate a report for each image with a vision-language model, which sees no label.

    Args:
        data: The images.
        out: The table file to write.
        model: The model's name or directory. It runs on this machine unless `server` is given.
        prompt: A prompt, or the name of a built-in one.
        max_tokens: The maximum length of a report.
        size: The side, in pixels, that images are resized to.
        server: The URL of an OpenAI-compatible server.
        api_key: The server's key; by default WARDROUND_REPORT_KEY.
        allow_host: The server's host name, as consent to send images to another machine.
        timeout: The seconds to wait for a reply.
        overwrite: Replace `out` if it exists.
        **keywords: `image`, `image_root` and `skip_bad_rows`.

    Returns:
        The table with the columns `report` and `report_source`. A refusal or a skipped row has an empty report.
    """
    if out:
        check_output(out, overwrite, [data])
    server_config = ServerConfig.resolve(server, api_key, allow_host, timeout)
    options = DataOptions.from_keywords(**keywords)
    check_columns = partial(check_report_columns, data)
    findings = load_validated_records(data, None, options, Purpose.PREDICTION, check_columns=check_columns)
    assert findings.records.images is not None
    images = list(findings.records.images)
    spec = build_report_spec(
        model, prompt, tiny=are_images_small(images), served=bool(server_config), max_tokens=max_tokens, size=size
    )
    reports = generate_reports(images, spec, server_config)
    table = build_report_table(data, findings.input_records, findings.kept, reports.texts, get_model_name(spec))
    if out:
        write_table(table, out)
        if findings.records.columns.image:
            warn_relative_image_paths(data, out, options.image_root)
    return table
