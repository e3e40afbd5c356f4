from typing import Annotated

import wardround
from wardround.cli import options as o
from wardround.cli.parsing import OptionGroup

# The ignored options let a site pass the same columns to every command.
_DATA_OPTIONS = OptionGroup(
    omitted=("one_row_per_patient", "site"), ignored=("label", "uncertain", "split", "label_map")
)


def predict(
    model: o.Model,
    data: o.Data,
    out: o.OutputFile,
    *,
    columns: Annotated[o.DataFlags, _DATA_OPTIONS],
    encoders: o.EncoderGroup,
    overwrite: o.Overwrite = False,
) -> None:
    """Write one row per input row, in order: the prediction, each label's probability, and the input's identifiers."""
    table = wardround.predict(model, data, out, overwrite=overwrite, **encoders, **columns)
    print(f"Wrote {len(table):,} predictions to {out}.")
