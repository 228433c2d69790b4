"""Decide which group labels may be a person's name, and give those groups public aliases."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from pytest_leakage.data.labels import Column, normalize_name
from pytest_leakage.results import Source

MIN_PUBLIC_IDENTITIES = 5
MIN_ITEMS_FOR_FULL_NAME = 200
"""From this size on, a label such as "New York" is public without an identity column."""
MAX_CODED_GROUPS = 12
"""More directories than this with codes for names, such as s1 to s40, are probably people."""
DIRECTORY_SOURCE_NAME = "a folder for each group"
_CATEGORY_TEXT = """
    aboriginal african afro alaska alaskan american amerindian arab asian asiatic biracial black
    brown caribbean caucasian caucasoid central chinese east eastern european filipino hawaiian
    hispanic indian indigenous islander japanese jewish korean latin latina latine latino latinx
    maori mena mestizo mexican middle mideast mixed multiracial nation native north northeast
    northern pacific roma saharan south southeast southern sub vietnamese west western white
    africa america asia europe oceania
    binary boy cis cisgender diverse female feminine girl male man masculine men nonbinary trans
    transgender woman women
    adolescent adult aged baby child children elder elderly infant kid old older senior teen
    teenager toddler year young younger youth
    dark darker deep fair fitzpatrick intermediate light lighter medium monk mst olive pale tan
    ii iii iv vi blond blonde blue gray green grey red yellow
    bald beard bearded eyeglasses glasses hair hat headscarf hijab makeup mask masked sunglasses
    disability disabled buddhist christian hindu muslim sikh
    age band category class cohort ethnicity gender group race sex skin tone type
    alpha beta gamma delta one two three first second third high low majority minority
    above all and below false less more no non none not of or other over plus than to true under
    unknown unspecified very with without yes
"""
CATEGORY_WORDS = frozenset(_CATEGORY_TEXT.split())
_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


def find_private_labels(
    identity_counts: Mapping[str, int], declared_counts: Mapping[str, int], source: Source
) -> dict[str, str]:
    """Return the labels that no report may hold, each with the reason.

    Args:
        identity_counts: By label, the number of identities. An item without one counts as one.
        declared_counts: By label, the number of distinct values in the identity column.
        source: The origin of the labels.
    """
    is_directory = source.name == DIRECTORY_SOURCE_NAME
    allows_codes = len(identity_counts) <= MAX_CODED_GROUPS

    def get_reason(label: str) -> str | None:
        if identity_counts[label] < MIN_PUBLIC_IDENTITIES:
            return f"fewer than {MIN_PUBLIC_IDENTITIES} people"
        has_identity = declared_counts[label] >= MIN_PUBLIC_IDENTITIES
        if is_directory and not has_identity and not _is_category(label, allows_codes):
            return "a directory without identities may be one person's; use a label table"
        # Subdirectories that were read as identities may be one person's videos or sessions.
        is_unverified = is_directory or not has_identity
        is_small = identity_counts[label] < MIN_ITEMS_FOR_FULL_NAME
        if is_unverified and is_small and _is_full_name(label):
            return "it resembles a person's name; use a label table with identity"
        return None

    return {label: reason for label in identity_counts if (reason := get_reason(label))}


def find_private_groups(column: Column, identity: Column | None, source: Source) -> set[str]:
    """Return the private labels of a probe set's column, whose duplicates are not yet known."""
    pairs = list(zip(column, identity or (None,) * len(column), strict=True))
    declared_counts = Counter(label for label, person in set(pairs) if label and person)
    anonymous_counts = Counter(label for label, person in pairs if label and not person)
    return set(find_private_labels(declared_counts + anonymous_counts, declared_counts, source))


def assign_aliases(labels: Sequence[str], private_labels: Collection[str]) -> list[str]:
    """Return `labels`, with a numbered alias that no label has in place of each private one."""
    aliases = (alias for number in count(1) if (alias := f"unnamed group {number}") not in labels)
    return [next(aliases) if label in private_labels else label for label in labels]


def _split_words(label: str) -> list[str]:
    """Return the words of `label`, without numbers and single letters that have a case."""
    words = _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", label))
    return [word for word in words if len(word) > 1 or word.lower() == word.upper()]


def _is_category(label: str, allows_codes: bool) -> bool:
    """Whether all words are in `CATEGORY_WORDS`. A code, such as "g1" or "20-29", has no word."""
    words = list(map(normalize_name, _split_words(label)))
    are_known = all({word, word.removesuffix("s")} & CATEGORY_WORDS for word in words)
    return are_known if words else allows_codes


def _is_full_name(label: str) -> bool:
    """Whether `label` has two capitalized words, as "Jane Doe" and "DOE_Jane" do."""
    capitalized_count = sum(word[0].isupper() for word in _split_words(label))
    return capitalized_count >= 2 and not _is_category(label, allows_codes=True)
