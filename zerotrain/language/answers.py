"""What a model hands to a metric that scores generated text."""

from typing import NamedTuple


class Answer(NamedTuple):
    """The tokens of one sample.

    Attributes:
        prompt: What the model was given. It is empty for a recording or a picture.
        tokens: What the model wrote, with no padding.
        reference: What the labels have in their place, or None for a sample without labels.
        is_cut: Whether the model was stopped before it had ended.
    """

    prompt: list[int]
    tokens: list[int]
    reference: list[int] | None
    is_cut: bool = False
