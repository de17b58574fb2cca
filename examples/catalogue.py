"""Reads a star catalogue from a CSV file, as archives and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import math
import re
import unicodedata

import numpy as np

# A header is matched without its case, punctuation and unit.
NAMES = {
    "ra": ("ra", "raj2000", "raicrs", "rightascension"),
    "dec": ("dec", "de", "dej2000", "decj2000", "deicrs", "declination"),
    "mag": ("vmag", "mag", "magnitude", "v"),
    "b_v": ("bv", "ci", "color", "colour", "colorindex", "colourindex"),
}
RANGES = {"ra": (-360, 360), "dec": (-90, 90), "mag": (-30, 40), "b_v": (-2, 10)}
BLANKS = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"}
MOST_TITLE_ROWS = 200


def _decode(data):
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _columns(header):
    """Each quantity's column. If two columns match, the name that comes first in NAMES wins."""
    plain = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in header]
    plain = [re.sub(r"(?<=.)(deg|degrees|hours|mag)$(?<!^vmag)", "", cell) for cell in plain]
    found = {}
    for quantity, names in NAMES.items():
        if name := next((name for name in names if name in plain), None):
            if plain.count(name) > 1:
                raise ValueError(f"two columns are named like {header[plain.index(name)]!r}")
            found[quantity] = plain.index(name)
    return found


def _find_header(text):
    """Gives a reader that has just passed the header, and the header."""
    for separator in ",;\t| ":
        reader = csv.reader(
            io.StringIO(text, newline=None),
            delimiter=separator,
            skipinitialspace=True,
            strict=False,
        )
        for row in itertools.islice(reader, MOST_TITLE_ROWS):
            if {"ra", "dec", "mag"} <= _columns(row).keys():
                return reader, row
    raise ValueError("no header names the columns ra, dec and mag; b_v is optional")


def _number(cell, quantity, hours):
    text = (
        unicodedata.normalize("NFKC", cell).strip().lstrip("'").replace("−", "-").replace(",", ".")
    )
    if text.lower() in BLANKS:
        return math.nan
    sexagesimal = re.fullmatch(r"([+-]?)(\d+)[: ]([0-5]?\d)[: ]([0-5]?\d(?:\.\d*)?)", text)
    if sexagesimal and quantity in ("ra", "dec"):
        sign, *parts = sexagesimal.groups()
        value, hours = float(sign + "1") * np.polyval([*map(float, parts[::-1])], 1 / 60), True
    else:
        try:
            value = float(text)
        except ValueError:
            raise ValueError(f"{quantity} is {cell!r}, which is not a number") from None
    value *= 15 if hours and quantity == "ra" else 1
    low, high = RANGES[quantity]
    if not low <= value <= high:
        raise ValueError(f"{quantity} is {cell!r}, which is outside {low} to {high}")
    return value


def read(path, ra_hours=False):
    """Gives ra and dec in degrees, mag and b_v, and the numbers of the lines skipped.

    A line is skipped if its position or magnitude is blank. A blank colour is NaN.
    """
    reader, header = _find_header(_decode(path.read_bytes()))
    columns, stars, skipped = _columns(header), [], []
    hours = ra_hours or "hours" in header[columns["ra"]].lower()
    for row in reader:
        if not "".join(row).strip(" \t\x1a") or row[0].startswith(("#", "```")) or row == header:
            continue
        cells = dict(enumerate(row))
        if not stars and not re.search(r"\d", "".join(row)):  # units, or a rule under the header
            hours |= cells.get(columns["ra"], "").strip().lower() in ("h", "hr", "hour", "hours")
            continue
        try:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"it has {len(row)} cells, but the header has {len(header)}")
            star = [_number(cells.get(columns.get(name), ""), name, hours) for name in NAMES]
        except ValueError as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None
        if any(map(math.isnan, star[:3])):
            skipped.append(reader.line_num)
        else:
            stars.append(star)
    if not stars:
        raise ValueError("no row has a position and a magnitude")
    return np.array(stars).T, skipped
