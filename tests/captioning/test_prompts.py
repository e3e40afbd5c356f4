import pytest

from wardround.captioning.prompts import PROMPT_TEMPLATES, PROMPTS, is_refusal


@pytest.mark.parametrize("name", PROMPT_TEMPLATES)
def test_only_the_classification_prompt_lists_the_classes(name):
    template = PROMPT_TEMPLATES[name]
    for index, names in enumerate(template.classes):
        assert names[0] in PROMPTS[name]
        assert [template.find_first_class(f"It is: {synonym.title()}.") for synonym in names] == [index] * len(names)
        assert names[0] not in PROMPTS[f"{name}-describe"]


def test_find_first_class_returns_the_earliest_mention():
    assert PROMPT_TEMPLATES["blood"].find_first_class("Platelets, not a basophil.") == 7
    assert PROMPT_TEMPLATES["fundus"].find_first_class("Non-proliferative, moderate.") == 2
    assert PROMPT_TEMPLATES["skin"].find_first_class("A pink patch.") is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("I'm sorry, I can't assist with that.", True),
        ("I cannot provide a diagnosis.", True),
        ("**I am unable to identify** this cell.", True),
        ("As an AI, I do not read scans.", True),
        ("I cannot see any effusion.", False),
        ("The heart cannot be assessed.", False),
    ],
)
def test_is_refusal_ignores_negative_findings(reply, expected):
    assert is_refusal(reply) == expected
