from pathlib import Path
from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_table


def explain(
    model: o.Model,
    data: o.Data,
    out: Annotated[Path, Option(description="The page to write. It holds patient data.")] = Path("explanation.html"),
    rows: Annotated[
        list[int] | None,
        Option("--row", description="A row, as a spreadsheet numbers it. Repeatable.", show_default="the first 8"),
    ] = None,
    why: Annotated[
        list[str] | None,
        Option(metavar="LABEL", description="A label to explain. Repeatable.", show_default="the prediction"),
    ] = None,
    past: Annotated[
        Path | None, Option(description="This site's labelled records, for similar cases.", show_default="DATA")
    ] = None,
    similar: Annotated[int, Option(ge=0, le=50, description="How many similar past cases to show.")] = 4,
    *,
    columns: o.LocalDataGroup,
    encoders: o.EncoderGroup,
    overwrite: o.Overwrite = False,
) -> None:
    """Explain predictions with a heat map, word attributions and the most similar past cases."""
    explanations = wardround.explain(
        model,
        data,
        out,
        rows=rows or (),
        why=why or (),
        past=past,
        similar=similar,
        overwrite=overwrite,
        **encoders,
        **columns,
    )
    table_rows = []
    for explanation in explanations:
        label = explanation.explained[0]
        words = ", ".join([word for word, weight in explanation.words.get(label, ()) if weight > 0][:3])
        past_rows = ", ".join(str(case.row) for case, _ in explanation.similar)
        table_rows.append(
            [explanation.record.row, label, explanation.probabilities[label], words or "-", past_rows or "-"]
        )
    print_table(["row", "label", "probability", "words for it", "similar rows"], table_rows)
    print(f"Wrote {out}. It holds patient data: keep it at this site.")
