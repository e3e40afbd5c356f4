"""Linear models on frozen encoders that train for several rounds."""

from wardround.methods.protocol import Method
from wardround.methods.refine.descent import DescentRefine
from wardround.methods.refine.exact import ExactRefine
from wardround.methods.refine.private import PrivateRefine
from wardround.study import Study


def build_refine(study: Study) -> Method:
    """Return the estimator for the study's privacy level and format."""
    if study.privacy.level != "private":
        return ExactRefine(study)
    return DescentRefine(study) if study.format >= 2 else PrivateRefine(study)
