"""Label Studio's JSON export, as records of each task's data and its annotation."""

from typing import Any

CHOICES = "choices"  # The short exports write several labels as {"choices": [...]}.
UNLABELLED = "unlabelled because"


def as_records(tasks: list[Any]) -> list[dict[str, Any]]:
    """Empty for a document of any other layout. A project's only question becomes `label`."""
    try:
        answers = [_distinct_answers(task["annotations"]) for task in tasks]
        # A label in the data was imported with it, and the annotation is to replace that.
        records = [{k: v for k, v in task["data"].items() if k != "label"} for task in tasks]
    except (KeyError, TypeError, AttributeError):
        return []
    questions = dict.fromkeys(
        name for annotations in answers for one in annotations for name in one
    )
    for question in questions:
        values = [
            annotations[0].get(question, []) if len(annotations) == 1 else []
            for annotations in answers
        ]
        is_single = not any(v[1:] or isinstance(v[0], dict) for v in values if v)
        for record, value in zip(records, values, strict=True):
            name = question if len(questions) > 1 else "label"
            record[name] = next(iter(value), None) if is_single else value
    for record, annotations in zip(records, answers, strict=True):
        if len(annotations) != 1:
            record[UNLABELLED] = (
                "the annotations disagree" if annotations else "the task is not annotated"
            )
    return records


def _distinct_answers(annotations: list[dict[str, Any]]) -> list[dict[str, list[Any]]]:
    done = [one for one in annotations if not one.get("was_cancelled")]
    found = []
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        answer: dict[str, list[Any]] = {}
        for result in filter(lambda result: "from_name" in result, annotation["result"]):
            value = result["value"]
            given = [value] if "start" in value else value.get(result["type"], [])
            given = given if isinstance(given, list) else [given]
            answer[result["from_name"]] = sorted(
                answer.get(result["from_name"], []) + given, key=str
            )
        found += [answer] * (answer not in found)
    return found
