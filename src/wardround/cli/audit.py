import json
from dataclasses import asdict, astuple

import wardround
from wardround.cli import options as o
from wardround.cli.display import print_table


def audit(
    data: o.Data,
    study: o.Study,
    *,
    columns: o.LocalDataGroup,
    as_json: o.Json = False,
) -> None:
    """Measure, on this site's own records, the membership leakage at each privacy level. Nothing is released."""
    results = wardround.audit(data, study, **columns)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
        return
    print_table(["level", "membership test", "AUC", "true positives at 1% false"], map(astuple, results))
    print("Chance is 0.5 and 0.01. The other sites' records are taken as known, so masked fares no better than open.")
