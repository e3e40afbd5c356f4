import wardround
from wardround.cli import options as o


def withdraw(
    study: o.Study, name: o.Name, out: o.OutputFile, yes: o.Yes = False, overwrite: o.Overwrite = False
) -> None:
    """Leave a study permanently, so that the others can finish a masked one without this site."""
    wardround.withdraw(study, name, out, yes=yes, overwrite=overwrite)
    print(f"Wrote {out}. Send it to the other sites, or to the coordinator to pass on.")
