"""Chooses the target and the features, and the SQL that turns each into numbers."""

from collections import Counter
from typing import NamedTuple

from jaxgd.cli.reading.header import columns_named, listed, matching_columns
from jaxgd.cli.reading.sources import Request, Source
from jaxgd.cli.reading.survey import Survey


class Choice(NamedTuple):
    columns: list[int]  # the features, and then the target
    expressions: list[str]
    left_out: dict[str, str]  # by name, why
    classes: tuple[str, str] | None  # a text target's two labels, which stand for 0 and 1


def target_column(source: Source, target: str) -> int:
    found = matching_columns(target, source.names)
    if len(found) > 1:
        names = listed([source.names[column] for column in found])
        raise ValueError(f"--target {target!r} fits several columns, {names}: rename one.")
    return found[0]


def choose(survey: Survey, request: Request, two_classes: bool) -> Choice:
    source = survey.source
    target = target_column(source, request.target)
    features, left_out = _features(survey, request, target)
    labelled = two_classes and not survey.holds_numbers(target)
    numeric = features + [target] * (not labelled)
    for column in numeric:
        _check_column(survey, column, is_target=column == target)
    mark = survey.decimal_mark(numeric, request.decimal)

    def expression(column: int) -> str:
        if column in source.typed or (mark == "." and survey.is_plain(column)):
            return f"try_cast(c{column} AS DOUBLE)"
        return f"number(c{column}, '{'.' if mark == ',' else ','}')"

    expressions = list(map(expression, numeric))
    classes = _classes(survey, target) if labelled else None
    if classes:
        expressions.append(f"list_position(getvariable('classes'), lower(tidy(c{target}))) - 1")
    return Choice([*features, target], expressions, left_out, classes)


def _features(survey: Survey, request: Request, target: int) -> tuple[list[int], dict[str, str]]:
    names = survey.source.names
    ignored, asked = columns_named(request.ignore, names), columns_named(request.features, names)
    if target in asked:
        raise ValueError(f"{names[target]!r} is the target, so it cannot be one of --features.")
    features, left_out = [], {}
    for column in asked or range(len(names)):
        numbers, words = survey.holds_numbers(column), survey.count(column, "word")
        if column == target or column in ignored:
            continue
        if asked or (numbers and names[column]):
            features.append(column)
        elif names[column]:
            left_out[names[column]] = "text" if words else "empty"
        elif numbers or words:
            left_out[f"column {column + 1}"] = "no name"
    if not features:
        causes = "".join(f" {name!r} is left out: {why}." for name, why in left_out.items())
        raise ValueError(f"No column of numbers is left to predict {names[target]!r} from.{causes}")
    for name, count in Counter(names[column] for column in features).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}: rename them, or --ignore them.")
    return features, left_out


def _check_column(survey: Survey, column: int, is_target: bool) -> None:
    if survey.holds_numbers(column):
        survey.check_numbers(column, "" if is_target else ", or leave the column out with --ignore")
    elif words := survey.of(column, "word"):
        hint = " To predict one of two labels, use jaxgd fit --loss logistic." * is_target
        raise ValueError(f"Column {survey.cite(words[0])}: it holds text, not numbers.{hint}")
    else:
        raise ValueError(f"Column {survey.source.names[column]!r} is empty.")


def _classes(survey: Survey, target: int) -> tuple[str, str]:
    source = survey.source
    labels = source.ask(f"""
        SELECT lower(tidy(c{target})) AS label, first(tidy(c{target})), min(row) FROM cells
        WHERE {survey.data_rows} AND bare_kind(label) <> 'empty'
        GROUP BY label ORDER BY count(*) DESC LIMIT 3
    """)
    if len(labels) != 2:
        third = (
            f": {labels[2][1]!r} on {source.place(labels[2][2])} is a third" if labels[2:] else ""
        )
        raise ValueError(
            f"A logistic loss needs two labels in {source.names[target]!r}, and it has "
            f"{'more' if third else len(labels)}{third}."
        )
    low, high = sorted(labels)
    source.ask("SET VARIABLE classes = $labels", labels=[low[0], high[0]])
    return low[1], high[1]
