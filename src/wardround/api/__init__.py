"""The Python API: one module per command, which resolves arguments, calls the lower packages and writes outputs.

Parameters that several commands share:
    data: A table, a DataFrame, an image directory or an archive. `DataKeywords` lists the keywords for reading it.
    study, model: The object, or its path.
    home: The directory of the site's keys and ledger; by default WARDROUND_HOME.
    yes: Approve without a prompt. The summary is still printed.
    overwrite: Replace an earlier output.
"""
