"""Chooses the target and the features, and the SQL that turns each into numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from jaxgd.cli.reading.header import columns_named, listed, matching_columns
from jaxgd.cli.reading.sources import MOST_COLUMNS, Request, Source
from jaxgd.cli.reading.survey import Survey


def only_column(source: Source, name: str) -> int:
    if len(found := matching_columns(name, source.names)) > 1:
        names = listed([source.names[column] for column in found])
        raise ValueError(f"{name!r} fits several columns, {names}: rename one.")
    return found[0]


def features_of(survey: Survey, request: Request, target: int) -> tuple[list[int], dict[str, str]]:
    """With the names of those that are left out, and why."""
    names, features, left_out = survey.source.names, [], {}
    lists = request.ignore, request.features, request.categorical
    ignored, asked, coded = (columns_named(given, names) for given in lists)
    if target in asked + coded:
        raise ValueError(f"{names[target]!r} is the target, so it cannot be a feature.")
    for column in dict.fromkeys(asked + coded) if asked else range(len(names)):
        numbers, words = survey.holds_numbers(column), survey.count(column, "word")
        if column == target or column in ignored:
            continue
        if asked or column in coded or (numbers and names[column]):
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


def expressions(
    survey: Survey, columns: list[int], levels: Mapping[int, Sequence[str]], decimal: str | None
) -> list[str]:
    """A column with `levels` gives each cell's place among those, or -1 if it has none."""
    numeric = [column for column in columns if column not in levels]
    mark = survey.decimal_mark(numeric, decimal)

    def expression(column: int) -> str:
        if column in levels:
            keys = "SELECT list_transform($levels, lambda x: category(x))"
            survey.source.ask(f"SET VARIABLE l{column} = ({keys})", levels=list(levels[column]))
            cell = f"category(c{column}::VARCHAR)"
            place = f"coalesce(list_position(getvariable('l{column}'), {cell}), 0) - 1"
            return f"if({cell} IS NULL, NULL, {place})"
        if column in survey.source.typed or (mark == "." and survey.is_plain(column)):
            return f"try_cast(c{column} AS DOUBLE)"
        return f"number(c{column}, '{'.' if mark == ',' else ','}')"

    return list(map(expression, columns))


def levels_of(survey: Survey, column: int, most: int = MOST_COLUMNS) -> list[str]:
    """Its categories in order, each as it is first written."""
    source, cell = survey.source, f"c{column}::VARCHAR"
    spelling = "label" if column in source.typed else f"first(tidy({cell}))"
    found = source.ask(f"""
        SELECT try_cast(label AS DOUBLE), label, spelling, first_row FROM (
            SELECT category({cell}) AS label, {spelling} AS spelling, min(row) AS first_row,
                count(*) AS size
            FROM cells WHERE {survey.data_rows} AND label IS NOT NULL GROUP BY label
        ) ORDER BY size DESC, first_row LIMIT {most + 1}
    """)
    if len(found) > most:
        raise ValueError(
            f"{source.names[column]!r} may have at most {most:,} labels, and it has more: "
            f"{found[-1][2]!r} on {source.place(found[-1][3])} is one."
        )
    return [own[2] for own in sorted(found, key=lambda own: (own[0] is None, own[0] or 0, own[1]))]
