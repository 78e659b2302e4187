"""Parse cells that list several labels, such as `a b`, `a|b` or `['a', 'b']`."""

from collections.abc import Collection

type Tags = tuple[str, ...]

# A character that occurs in a column, and the separator that it suggests.
_SEPARATOR_BY_CHARACTER = {";": ";", ",": ",", "[": ","}
_STRIPPED_CHARACTERS = " []'\""
_MIN_COMBINATIONS_PER_TAG = 3


def infer_separator(cells: Collection[str], known_tags: Collection[str] = ()) -> str:
    """Return the separator of a column: the one that yields known tags, or recurring tags."""
    text = "".join(cells)
    if "|" in text:
        return "|"
    separators = [value for key, value in _SEPARATOR_BY_CHARACTER.items() if key in text]
    if not text.startswith("["):
        separators.append(" ")
    tag_lists = {separator: _split_cells(cells, separator).values() for separator in separators}
    known = set(known_tags)
    matching = [key for key, lists in tag_lists.items() if all(map(known.issuperset, lists))]
    recombining = [key for key, lists in tag_lists.items() if do_tags_recombine(lists)]
    return [*matching, *recombining, *separators][0]


def parse_tags(cells: Collection[str], known_tags: Collection[str] = ()) -> dict[str, Tags]:
    """Return the tags of each distinct cell of a column."""
    return _split_cells(cells, infer_separator(cells, known_tags))


def are_tag_lists(cells: Collection[str]) -> bool:
    """Return whether distinct cells are certainly lists: bracketed, or few words in many mixes."""
    if all(cell.startswith("[") and cell.endswith("]") for cell in cells):
        return True
    tag_lists = {tags for tags in parse_tags(cells).values() if tags}
    words = {tag for tags in tag_lists for tag in tags}
    # A word that never occurs alone may be part of a name, as in "apple" and "rotten apple".
    single_tags = {tags[0].casefold() for tags in tag_lists if len(tags) == 1}
    all_occur_alone = all(word.casefold() in single_tags for word in words)
    has_many_combinations = len(tag_lists) > _MIN_COMBINATIONS_PER_TAG * len(words)
    has_varying_length = len(set(map(len, tag_lists))) > 1
    return (
        do_tags_recombine(tag_lists)
        and has_varying_length
        and (all_occur_alone or has_many_combinations)
    )


def do_tags_recombine(tag_lists: Collection[Tags]) -> bool:
    """Return whether there are more lists than words. Names like "golden retriever" add words."""
    return len(set(tag_lists)) > len({tag for tags in tag_lists for tag in tags})


def _split_cells(cells: Collection[str], separator: str) -> dict[str, Tags]:
    def split_cell(cell: str) -> Tags:
        parts = cell.split() if separator == " " else cell.split(separator)
        return tuple(filter(None, (part.strip(_STRIPPED_CHARACTERS) for part in parts)))

    return {cell: split_cell(cell) for cell in cells}
