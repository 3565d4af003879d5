"""The offline page on which a person answers one question about each row."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from embedkit.data.tables import guard
from embedkit.inputs.base import Example
from embedkit.report.pages import embedded_picture, render

PICTURE_SIDE = 640  # pixels
DIGITS = "1234567890"
ORDINAL_NAMES = {"text": "First text", "text_pair": "Second text"}


@dataclass(frozen=True)
class Prompt:
    """What the page asks about each row.

    Attributes:
        column: The CSV column that takes the answers: "label", or an attribute.
        choices: The classes or values to choose from.
        question: The user's wording of the question, if any.
        explanations: What some of the choices mean.
    """

    column: str
    choices: Sequence[str]
    question: str | None = None
    explanations: Mapping[str, str] = field(default_factory=dict)


def labelling_page(
    examples: Sequence[Example],
    prompt: Prompt,
    header: Sequence[str],
    lines: Sequence[Sequence[str]],
    file_name: str,
    text_names: Sequence[str] = tuple(ORDINAL_NAMES),
) -> str:
    """Return the HTML page for labelling rows. It shows no prediction, id or path, which would bias the answers.

    Args:
        examples: The input of each row.
        prompt: The question and its possible answers.
        header: The column names of the CSV that the page saves, including `prompt.column`.
        lines: That CSV's cells for each row, with the key first. The page fills in the answer and keeps the rest.
        file_name: The name under which the browser saves it.
        text_names: The manifest's columns for the two texts of a pair.
    """
    job = {
        "question": prompt.question or _question(prompt, examples[0]),
        "fileName": file_name,
        "header": header,
        "labelColumn": header.index(prompt.column),
        "textNames": [ORDINAL_NAMES.get(name, name) for name in text_names],
        "classes": [
            {"name": name, "cell": guard(name), "key": key, "explanation": prompt.explanations.get(name, "")}
            for name, key in zip(prompt.choices, _keys(prompt.choices), strict=True)
        ],
        "rows": [
            {
                "picture": item.picture and embedded_picture(item.picture, PICTURE_SIDE),
                "texts": item.texts,
                "cells": list(map(guard, line)),
            }
            for item, line in zip(examples, lines, strict=True)
        ],
    }
    return render("labelling.html", job=job)


def _question(prompt: Prompt, example: Example) -> str:
    subject = "picture" if example.picture else "pair of texts" if len(example.texts) == 2 else "text"
    if prompt.column == "label":
        return f"Which class does this {subject} belong to?"
    if {choice.lower() for choice in prompt.choices} == {"yes", "no"}:
        return f"Does “{prompt.column}” apply to this {subject}?"
    return f"Which value of “{prompt.column}” fits this {subject}?"


def _keys(choices: Sequence[str]) -> Sequence[str | None]:
    """Each choice's keyboard key, or None where names are typed. The key 2 never stands for another number."""
    if set(choices) <= set(DIGITS):
        return choices
    if len(choices) > len(DIGITS) or any(re.fullmatch(r"[-+]?[\d.]+", choice) for choice in choices):
        return [None] * len(choices)
    return DIGITS[: len(choices)]
