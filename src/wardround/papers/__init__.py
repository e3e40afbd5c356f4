"""The experiments of the OmniMed-FL and FedMME papers. Only the `reproduce` command imports this package."""
