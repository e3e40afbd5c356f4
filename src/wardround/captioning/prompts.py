"""The built-in prompts, and the parsing of replies. A study has one prompt, so it cannot leak a record's label."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class PromptTemplate:
    """An image type, the question that classifies it, and the findings to describe.

    `classes` holds the names that a report may use for each class, in the order of the public data set's indices.
    """

    image: str
    question: str
    classes: tuple[tuple[str, ...], ...]
    findings: str

    @property
    def classification_prompt(self) -> str:
        """The prompt that lists the classes and asks for one."""
        *other_names, last_name = (names[0] for names in self.classes)
        choices = f"{', '.join(other_names)} or {last_name}"
        return f"This is {self.image}. {self.question}: {choices}? Name one, then describe {self.findings}."

    @property
    def description_prompt(self) -> str:
        """The prompt that asks only for a description."""
        return f"This is {self.image}. Describe {self.findings}."

    def find_first_class(self, report: str) -> int | None:
        """Return the index of the class that `report` mentions first, or None."""
        mentions = [
            (match.start(), index)
            for index, names in enumerate(self.classes)
            for name in names
            if (match := re.search(rf"(?<![\w-]){re.escape(name)}", report, re.IGNORECASE))
        ]
        return min(mentions)[1] if mentions else None


PROMPT_TEMPLATES = {
    "blood": PromptTemplate(
        "a microscope image of one stained blood cell",
        "Which type is it",
        (
            ("basophil",),
            ("eosinophil",),
            ("erythroblast",),
            ("immature granulocyte",),
            ("lymphocyte",),
            ("monocyte",),
            ("neutrophil",),
            ("platelet", "thrombocyte"),
        ),
        "its size, its colour and the shape of its nucleus",
    ),
    "skin": PromptTemplate(
        "a dermatoscopic image of a skin lesion",
        "Which is it",
        (
            ("actinic keratosis",),
            ("basal cell carcinoma",),
            ("benign keratosis", "seborrheic keratosis"),
            ("dermatofibroma",),
            ("melanoma",),
            ("melanocytic nevus", "nevus", "nevi", "naevus"),
            ("vascular lesion",),
        ),
        "its colour, shape and border",
    ),
    "chest": PromptTemplate(
        "a chest X-ray",
        "Which does it show",
        (("normal lungs", "normal"), ("abnormal lungs", "abnormal", "pneumonia", "opacity")),
        "the lungs, the heart and any opacity or fluid",
    ),
    "fundus": PromptTemplate(
        "a photograph of the retina",
        "Which grade of diabetic retinopathy does it show",
        (("none", "no diabetic retinopathy"), ("mild",), ("moderate",), ("severe",), ("proliferative",)),
        "the vessels and any haemorrhages, microaneurysms or exudates",
    ),
}

DEFAULT_PROMPT = "general"
PROMPTS = {
    DEFAULT_PROMPT: "What does this medical image show? Describe it in detail.",
    **{name: template.classification_prompt for name, template in PROMPT_TEMPLATES.items()},
    **{f"{name}-describe": template.description_prompt for name, template in PROMPT_TEMPLATES.items()},
}

# Only the start is matched: "the heart cannot be assessed" later in a report is a finding.
_REFUSAL_PATTERN = re.compile(
    r"\W*(i (don['’]t|do not|can['’]?t|cannot) see (an|any|the) (image|picture|photo)|no image (is|was|has been) "
    r"|sorry\b|as an ai\b|i apologi[sz]e|i(['’]m| am) (\w+ )?sorry|(unfortunately,? )?i"
    r"( can['’]?t| cannot| can not| won['’]t| will not|(['’]m| am) (unable|not able) to)"
    r" (assist|help|provide|identify|classify|diagnose|analy[sz]e|interpret|describe|comply|answer|view|process))",
    re.IGNORECASE,
)


def is_refusal(reply: str) -> bool:
    """Return whether `reply` starts with a refusal in English."""
    return bool(_REFUSAL_PATTERN.match(reply))


_OPENING_TAG = r"<think(?:ing)?>|\[THINK\]"
_CLOSING_TAG = r"</think(?:ing)?>|\[/THINK\]"
_REASONING_BLOCK = re.compile(rf"(?:{_OPENING_TAG}).*?(?:{_CLOSING_TAG}|\Z)", re.DOTALL)


def strip_reasoning(reply: str) -> str:
    """Remove each reasoning block from a reply.

    Args:
        reply: A model's output. A block may lack its closing tag, if it was truncated, or its opening tag, if the chat
            template put that in the prompt.

    Returns:
        The answer. A reply without reasoning is returned unchanged.
    """
    return re.split(_CLOSING_TAG, _REASONING_BLOCK.sub("", reply))[-1]
