"""How people write numbers, in DuckDB's SQL. A cell is of one of these kinds:

either   12   1 234   1.5e3     the same under either decimal mark
.        1.5   1,234.5          shows the decimal mark to be a point
,        1,5   1.234,5          shows it to be a comma
.?  ,?   1.234   1,234          has a mark that may be decimal, or may group thousands
empty    NA   n/a               or nothing at all
word     anything else
absent   the row ended before this cell
"""

NUMBER_KINDS = ("either", ".", ",", ".?", ",?")

_THOUSANDS = r"[-+]?[1-9]\d{0,2}"


def _written_with(mark: str, group: str) -> str:
    grouped = rf"{_THOUSANDS}([{group}]\d{{2,3}})*[{group}]\d{{3}}"
    return rf"(([-+]?\d+|{grouped})([{mark}]\d*)?|[-+]?[{mark}]\d+)%?"


MACROS = rf"""
CREATE MACRO tidy(cell) AS
    regexp_replace(cell, '^[\s\pZ\x{{200b}}\x{{feff}}]+|[\s\pZ\x{{200b}}]+$', '', 'g');

-- The kind of the commonest cells, found without a regular expression. NULL for the others.
CREATE MACRO plain_kind(cell) AS CASE
    WHEN cell IS NULL THEN 'absent'
    WHEN cell = '' THEN 'empty'
    WHEN ascii(cell) BETWEEN 65 AND 122  -- only NA, true and false start with a letter
        THEN CASE WHEN NOT contains('ntfNTF', chr(ascii(cell))) THEN 'word' END
    WHEN NOT coalesce(isfinite(try_cast(cell AS DOUBLE)), false) THEN NULL
    WHEN contains(cell, '_') OR suffix(cell, ' ') THEN NULL
    WHEN NOT contains(cell, '.') OR contains(cell, 'e') OR contains(cell, 'E') THEN 'either'
    WHEN length(cell) - strpos(cell, '.') = 3 AND regexp_full_match(cell, '\s*{_THOUSANDS}\.\d+')
        THEN '.?'
    ELSE '.' END;

-- A number without its currency sign and the spaces between thousands, and with a plain minus.
CREATE MACRO bare(cell) AS CASE
    WHEN regexp_full_match(cell, '-?[\d.,]+') THEN cell
    WHEN regexp_full_match(cell, '(?i)\s*true\s*') THEN '1'
    WHEN regexp_full_match(cell, '(?i)\s*false\s*') THEN '0'
    WHEN NOT regexp_matches(cell, '\d') THEN lower(tidy(cell))
    ELSE regexp_replace(
        regexp_replace(
            replace(lower(tidy(regexp_replace(cell, '\pZ?\p{{Sc}}\pZ?', ''))), '−', '-'),
            '[\pZ''’](\d{{3}}\b|%)', '\1', 'g'),
        '^\((\d.*)\)$|^(\d[\d.,]*)-$', '-\1\2') END;

-- A currency sign, % or true/false: one column's numbers must not mix them.
CREATE MACRO notation(cell, text) AS CASE
    WHEN suffix(text, '%') THEN '%'
    WHEN text IS NULL OR text = cell THEN ''
    WHEN text IN ('0', '1') AND contains(lower(cell), 'e') THEN 'true/false'
    ELSE regexp_extract(cell, '\p{{Sc}}') END;

CREATE MACRO bare_kind(text) AS CASE
    WHEN text IN ('', 'na', 'n/a', '#n/a', 'nan', 'null') THEN 'empty'
    WHEN NOT regexp_matches(text, '^[-+.,\d]') THEN 'word'
    WHEN regexp_full_match(text, '{_THOUSANDS},\d{{3}}%?') THEN ',?'
    WHEN regexp_full_match(text, '{_THOUSANDS}\.\d{{3}}%?') THEN '.?'
    WHEN regexp_full_match(text, '[-+]?(\d+%?|(\d+[.,]?\d*|[.,]\d+)e[-+]?\d+)') THEN 'either'
    WHEN regexp_full_match(text, '{_written_with(",", ".")}') THEN ','
    WHEN regexp_full_match(text, '{_written_with(".", ",")}') THEN '.'
    ELSE 'word' END;

-- A category, whatever its letter case, and a whole number however it is written. NULL if empty.
CREATE MACRO category(cell) AS CASE WHEN bare_kind(lower(tidy(cell))) <> 'empty' THEN
    regexp_replace(lower(tidy(cell)), '^0*(\d+)(\.0*)?$', '\1') END;

CREATE MACRO number(cell, thousands) AS try_cast(replace(replace(
    regexp_replace(bare(cell), '[' || thousands || '](\d{{2,3}}\b)', '\1', 'g'),
    ',', '.'), '%', 'e-2') AS DOUBLE);
"""
