"""Looks for a person everywhere, knowing nothing of how erasure works."""

import contextlib
import html
import json
import re
from collections import Counter

from django.db import connection
from django.urls import resolve

from llmflow.core.spelling import fold

PAGES_OF_A_KIND = 6


def found_in(text, needles):
    text = fold(text)
    spellings = {needle: {fold(needle), json.dumps(needle)[1:-1].lower()} for needle in needles}
    return {needle for needle, forms in spellings.items() if any(form in text for form in forms)}


def in_database(needles):
    """For each table that holds any, which."""
    found = {}
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            found[table] = found_in(
                "\n".join(str(value) for row in cursor.fetchall() for value in row), needles
            )
    return {table: hits for table, hits in found.items() if hits}


def in_files(paths, needles):
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found[path.name] = found_in(path.read_bytes().decode(errors="replace").replace("\0", ""), needles)
    return {name: hits for name, hits in found.items() if hits}


def in_pages(get, needles, start):
    """Follows the console's links, with the lists of what has ended too. Also returns how many it read."""
    waiting = [start, "/console/", "/console/people?state=disabled", "/console/keys?state=revoked"]
    waiting += [f"/console/usage?group={group}" for group in ("user", "key")]
    seen, kinds, found = set(waiting), Counter(), {}
    while waiting:
        text = html.unescape(get(path := waiting.pop(0)))
        found[path] = found_in(text, needles)
        for link in re.findall(r'<a [^>]*href="(/console/[^"#]*|\?page=\d+)"', text):
            link = path.partition("?")[0] + link if link.startswith("?") else link
            kind = resolve(link.partition("?")[0]).route
            if link not in seen and kinds[kind] < PAGES_OF_A_KIND:
                seen.add(link)
                kinds[kind] += 1
                waiting.append(link)
    return {path: hits for path, hits in found.items() if hits}, len(found)
