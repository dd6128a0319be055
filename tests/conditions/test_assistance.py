import pytest

from tests.conditions import reference
from torch_dap.conditions import WORDS, complete, help_text


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("abs", ["absmax", "absmin"]),
        ("nan and Gr", ["nan and grad_norm"]),
        ("absmax > 1 a", ["absmax > 1 and"]),
        ("phase == b", ["phase == 'backward'"]),
        ('phase != "o', ['phase != "optimizer']),
        ("dtype in (float16, bf", ["dtype in (float16, bfloat16"]),
        ("op == 'layer_norm_b", ["op == 'layer_norm_backward"]),
        ("module == 'ab", []),
        ("t.ab", []),
    ],
)
def test_completions_fit_the_place(typed, completed):
    offers = complete(typed + " ignored", len(typed))
    assert [typed[: offer.start] + offer.label for offer in offers] == completed


def test_an_empty_condition_offers_every_word():
    assert set(WORDS) <= {offer.label for offer in complete("", 0)}


def test_help_covers_every_word_or_one():
    assert [line.split()[0] for line in help_text().splitlines()[1:]] == list(WORDS)
    assert "Example: zeros > 0.9" in help_text("Zeros")
    assert "did you mean 'zeros'?" in help_text("zeroes")


def test_the_manuals_reference_page_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run python -m tests.conditions.reference"
