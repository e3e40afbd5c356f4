import wardround
from wardround.cli import options as o


def enroll(
    data: o.Data,
    study: o.Study,
    name: o.Name,
    out: o.OutputFile,
    *,
    columns: o.ReleaseDataGroup,
    yes: o.Yes = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Generate this site's private keys, and write its public card."""
    wardround.enroll(data, study, name, out, yes=yes, overwrite=overwrite, **columns)
    print(f"Wrote {out}, with fingerprint {wardround.inspect(out)['fingerprint']}. Send it to the coordinator.")
