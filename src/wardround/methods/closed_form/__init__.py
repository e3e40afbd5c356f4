"""The default method: linear heads on frozen encoders, fitted in closed form from one exchange of sums."""

from wardround.methods.protocol import Method
from wardround.study import Study


def build_closed_form(study: Study) -> Method:
    """Return the estimator for the study's privacy level. `private` has its own features and its own fit."""
    if study.privacy.level == "private":
        from wardround.methods.closed_form.private import PrivateClosedForm

        return PrivateClosedForm(study)
    from wardround.methods.closed_form.exact import ClosedForm

    return ClosedForm(study)
