"""Classify a directory's name: a storage partition, a demographic category, or a person."""

import re
from collections.abc import Sequence
from string import ascii_lowercase

from pytest_leakage.data.labels import normalize_name
from pytest_leakage.errors import UsageError

MAX_GENDER_CODES = 5


def _to_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SPLIT_WORDS = _to_set(
    "train training trainval trainset val valid validation valset dev devel development devset "
    "test testing testset eval evaluation holdout heldout gallery probe probes query"
)
SHARD_WORDS = _to_set(
    "part pt partition shard batch fold split chunk set subset segment block folder dir directory "
    "disk disc cd dvd vol volume archive zip tar upload export dump download page run round "
    "session sess day week month version v cam camera"
)
STORAGE_WORDS = _to_set(
    "image images img imgs photo photos picture pictures pics face faces file files data dataset "
    "sample samples frames raw original originals processed align aligned crop crops cropped "
    "resized thumbnails thumbs augmented jpg jpeg png dcim output backup copy tmp temp unsorted"
)
_SOURCE_WORDS = _to_set(
    "lfw calfw cplfw celeb celeba celebahq ffhq fairface utk utkface vgg vggface casia webface "
    "msceleb ms1m glint megaface facescrub pubfig ijb ijba ijbb ijbc rfw bfw bupt cfp agedb cacd "
    "adience morph feret fgnet affectnet widerface digiface imdb wiki flickr kaggle youtube web "
    "scraped crawled public private internal external real fake synthetic generated labeled "
    "labelled annotated reviewed clean noisy filtered enroll enrol enrolment enrollment verify "
    "reference main extra primary secondary source target prod production staging legacy latest"
)
"""Public data sets and other origins of images, which may be the groups of another attribute."""
MONTH_WORDS = _to_set(
    "january february march april may june july august september october november december "
    "jan feb mar apr jun jul aug sep sept oct nov dec"
)
PERSON_WORDS = _to_set(
    "person people identity subject subj speaker participant patient individual user celebrity id"
)
INVARIANT_ATTRIBUTE_WORDS = _to_set(
    "race ethnicity ethnic ancestry gender sex skin tone fitzpatrick monk nationality"
)
"""Attributes of which a person has one value."""
DEMOGRAPHIC_WORDS = INVARIANT_ATTRIBUTE_WORDS | _to_set("age group religion caste disability")
_SKIN_SCALE_WORDS = _to_set("skin tone type fitzpatrick monk")
_GROUP_STEM_WORDS = DEMOGRAPHIC_WORDS | _to_set(
    "type skintype phototype skintone shade mst fst fitz fp ita scale class category cat cluster "
    "cohort band bin bracket level grade label code grp pop population ages aged years yrs yo "
    "decade under over g c gr st eth groupe grupo gruppe gruppo groep grupa grup typ tipo fototipo "
    "clase classe klasse группа тип 组 組 群 类 型 类型 グループ 그룹"
)
_CATEGORY_WORDS = _to_set(
    "male males female females man men woman women boy boys girl girls m f nonbinary non binary "
    "other unknown young old adult adults child children teen senior middle age aged "
    "black white asian east south southeast eastern indian african caucasian latino hispanic "
    "light medium dark frontal front profile left right indoor outdoor masked unmasked "
    "neutral happy smiling sad angry fear disgust surprise"
)
_PARTITION_WORDS = SPLIT_WORDS | SHARD_WORDS | STORAGE_WORDS | MONTH_WORDS
TIME_ATTRIBUTE_WORDS = _to_set("date time year month week day quarter birth born generation")
_COUNTER = r"(\d+|[a-z]|[ivx]+|one|two|three|four|five|first|second|third)"
_SHARD_PATTERN = re.compile(
    rf"\b({'|'.join(sorted(SHARD_WORDS - {'v'}))}) {_COUNTER}\b|^{_COUNTER} (part|batch|fold|half)$"
)
_YEAR = r"(19|20)\d\d"
_DATE_PATTERN = re.compile(
    rf"\b({_YEAR}( [qwh])? \d\d?|\d\d? \d\d? {_YEAR}|\d\d {_YEAR})\b"
    rf"|\b{_YEAR}(0[1-9]|1[0-2])([0-3]\d(\d{{6}})?)?\b"
    rf"|^({_YEAR}|\d\d \d\d \d\d)$"
)
_AGE_BAND_PATTERN = re.compile(r"(age )?(\d\d? ?(-|to| ) ?\d\d?|\d\d ?(\+|s)|(over|under) ?\d\d)")


def split_words(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name such as `trainSet_01`."""
    return re.findall(r"[^\W\d]+|\d+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def is_partition_name(name: str) -> bool:
    """Return whether `name` is, or contains, a split, a shard, a date or a storage term."""
    words = split_words(name)
    return (
        not SPLIT_WORDS.isdisjoint(words)
        or bool(_SHARD_PATTERN.search(" ".join(words)) or _DATE_PATTERN.search(" ".join(words)))
        or _consists_of(words, _PARTITION_WORDS | {"new"})
    )


def is_non_person_name(name: str, group: str) -> bool:
    """Return whether all of `name`, a subdirectory of `group`, is a partition or a category."""
    group_words = {word for word in split_words(group) if not word.isdigit()}
    words = [word for word in split_words(name) if word not in group_words]
    text = " ".join(words)
    return (
        _consists_of(words, _PARTITION_WORDS)
        or (bool(words) and set(words) <= _CATEGORY_WORDS | _PARTITION_WORDS)
        or bool(_SHARD_PATTERN.fullmatch(text) or _AGE_BAND_PATTERN.fullmatch(normalize_name(name)))
        or (all(map(str.isdigit, words)) and bool(_DATE_PATTERN.search(text)))
    )


def is_person_attribute(attribute: str) -> bool:
    return set(split_words(attribute)) <= PERSON_WORDS | {"name"}


def validate_group_names(names: Sequence[str], attribute: str) -> None:
    """Raise if directories are partitions of the data: as groups, they would pass any gate."""
    attribute_words = set(split_words(attribute))
    is_demographic = not attribute_words.isdisjoint(DEMOGRAPHIC_WORDS)
    is_partition_attribute = not attribute_words.isdisjoint(SHARD_WORDS | TIME_ATTRIBUTE_WORDS)
    if is_person_attribute(attribute) or (is_partition_attribute and not is_demographic):
        return
    partitions = [name for name in names if is_partition_name(name)]
    if not partitions and (
        _is_series(names, attribute_words, is_demographic)
        or (is_demographic and _are_sources(names))
    ):
        partitions = list(names)
    if partitions:
        raise UsageError(
            f"the subdirectories look like splits, shards or dates, not groups of {attribute}. "
            "Set root (or leakage_probe_set) to the directory that holds the groups, or use a "
            "label table. If they are the groups, rename them (group_1, group_2), or give the "
            "attribute a name such as split, batch or date.",
            f"not groups: {', '.join(partitions[:5])}",
        )


def _consists_of(words: list[str], vocabulary: frozenset[str]) -> bool:
    """Return whether `words` has a word of `vocabulary`, and otherwise only numbers."""
    terms = {word for word in words if not word.isdigit()}
    # A single letter, such as the Fitzpatrick type V, is a term only before a number.
    return bool(terms) and terms <= vocabulary and (len(words) > 1 or len(words[0]) > 1)


def _are_sources(names: Sequence[str]) -> bool:
    """Return whether half of `names` state only an origin: `lfw`, but not `lfw_hmong`."""
    word_sets = [{*split_words(name), *re.findall("[a-z0-9]+", name.lower())} for name in names]
    source_count = 0
    for words in word_sets:
        distinct_words = words - set.intersection(*word_sets)
        source_count += bool(
            words & _SOURCE_WORDS
            and (distinct_words & _SOURCE_WORDS or distinct_words <= _PARTITION_WORDS)
            and not any(len(word) > 1 for word in words & _CATEGORY_WORDS)
        )
    return len(names) > 1 and 2 * source_count >= len(names)


def _find_stem(names: Sequence[str]) -> list[str] | None:
    """Return the words that `names` share if they differ only in a counter, or else None."""
    texts = sorted(" ".join(split_words(name)) for name in names)
    # Letters are a counter only in sequence: `faces_f` and `faces_m` are groups.
    for match in re.finditer("a", texts[0]):
        prefix, suffix = match.string[: match.start()], match.string[match.end() :]
        if texts[:26] == [prefix + letter + suffix for letter in ascii_lowercase[: len(texts)]]:
            return f"{prefix} {suffix}".split()
    counter_pattern = r"\b(\d+|i{1,3}|iv|vi{1,3}|(?<= )v$|one|two|three|four|first|second|third)\b"
    stems = {tuple(re.sub(counter_pattern, "", text).split()) for text in texts}
    return list(stems.pop()) if len(stems) == 1 else None


def _is_series(names: Sequence[str], attribute_words: set[str], is_demographic: bool) -> bool:
    """Return whether `names` are hashes, offsets, or an unrelated stem with a counter."""
    if len(names) < 2:
        return False
    stem = _find_stem(names)
    if not is_demographic:  # `hospital1` may be a group of `site`, but `images_a` is not
        return _consists_of(stem or [], STORAGE_WORDS - attribute_words)
    hash_pattern = r"[0-9a-f]{2,}" if len(names) >= 16 else r"[0-9a-f-]{8,}"
    if all(re.fullmatch(hash_pattern, name) for name in names) and re.search(
        "[a-f]", "".join(names)
    ):
        return True
    if stem is None:
        return False
    is_skin_scale = not attribute_words.isdisjoint(_SKIN_SCALE_WORDS - {"type"})
    if not stem:  # small numbers are class codes, and only ages and tones are zero-padded
        pattern = rf"(?<!\d)(?!{_YEAR}(?!\d))\d{{4,}}"
        if not is_skin_scale and "age" not in attribute_words:
            pattern += r"|^0\d+$|(?<!\d)00\d"
        has_excess_codes = attribute_words <= {"gender", "sex"} and len(names) > MAX_GENDER_CODES
        return has_excess_codes or any(re.search(pattern, name) for name in names)
    if len("".join(stem)) <= 2 and all(name[0].isdigit() for name in names):
        return False  # a unit, as in `20s` or `20to29`
    # A stem may abbreviate the attribute, as `r1` does race.
    full_words = attribute_words | (_SKIN_SCALE_WORDS if is_skin_scale else set())
    return _GROUP_STEM_WORDS.isdisjoint(stem) and not any(
        full_word.startswith(word) for word in stem for full_word in full_words
    )
