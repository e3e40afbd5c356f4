"""The controls that a federated method is compared with: each site alone, and all records pooled."""

from collections.abc import Callable, Mapping

from wardround.encoders.dataset import EncodedDataset

CONTROLS = ("local", "pooled")


def run_control[T](
    control: str,
    sites: Mapping[str, EncodedDataset],
    pooled: EncodedDataset,
    train: Callable[[str, EncodedDataset], T],
    min_records: int = 1,
) -> list[T]:
    """Train each model of a control.

    Args:
        control: "local" for one model per site, or "pooled" for one model of all records.
        sites: Each site's training records.
        pooled: The training records of all sites.
        train: Called with the site's name, or "pooled", and the records to train on.
        min_records: "local" omits a site with fewer records.

    Returns:
        What `train` returned for each model, in the order of `sites`.
    """
    if control == "pooled":
        return [train(control, pooled)]
    return [train(name, dataset) for name, dataset in sites.items() if len(dataset) >= min_records]
