from typing import Annotated

from typer import Option

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_site_metrics
from wardround.errors import format_list


def adapt(
    model: o.Model,
    data: o.Data,
    out: o.OutputDirectory,
    new_site: Annotated[bool, Option("--new-site", description="This site took no part in the study.")] = False,
    *,
    columns: o.LocalDataGroup,
    encoders: o.EncoderGroup,
    overwrite: o.Overwrite = False,
) -> None:
    """Fit this site's own model, from the shared one and its records. The result stays here."""
    _, adaptation = wardround.adapt(model, data, out, new_site=new_site, overwrite=overwrite, **encoders, **columns)
    print_site_metrics("cross-validated", adaptation.alone, adaptation.shared, adaptation.blended)
    if adaptation.optimistic:
        print(
            "If the shared model was trained on these records, its scores here are too high, and the adapted ones too."
        )
    if adaptation.missing:
        missing_labels = format_list(adaptation.missing, 50)
        print(f"This site has no record of {missing_labels}, so only strong evidence will predict them.")
    print(f"Wrote {out}, with a weight of {adaptation.weight:.2f} on the study's evidence.")
    print("It is not for sharing: it holds this site's records without noise.")
