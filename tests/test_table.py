import json
from pathlib import Path

import jsonschema
import pytest

from safecast import SafecastError, table
from safecast.adapter import vocabularies
from safecast.table import Range, parse_version
from safecast.table.load import MAX_FILE_BYTES, SHIPPED, tomllib
from safecast.table.schema import json_schema
from safecast.table.write import as_data

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "data" / "format_1.toml"
CLEAN = STORED.read_text()


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [as_data(rule) for rule in table.read_file(path, vocabularies())]

    return read_content


def test_a_file_in_format_1_opens_whole(read):
    (rule,) = read(CLEAN)
    assert rule.pop("probe")[0]["inputs"] == [[1.5]]
    assert rule == {
        "id": "stored-rule",
        "framework": "jax",
        "symptom": "Something goes wrong.",
        "note": "Every key is used.",
        "links": ["https://example.org/1"],
        "evidence": "reported",
        "tier": "exact",
        "when": [
            {"versions": ">=0.4.30,<0.6", "arch": ["aarch64"], "os": ["linux"],
             "features": ["sve"], "lacks": ["sve2"], "virtual": False, "device": "cpu"},
            {"versions": "0.7.0", "device": "cpu"},
        ],
        "remedy": {"name": "operand-barrier", "operands": [0]},
        "match": [{
            "op": ["compare"], "dtype": ["bool"], "size": ">=2", "rank": "1",
            "attrs": {"comparison_direction": ["ge", "gt"], "operand_count": "2"},
            "operands": [
                {"op": ["abs"], "dtype": ["complex128", "complex64"],
                 "through": ["broadcast_in_dim", "reshape", "transpose"]},
                {},
            ],
            "any_operand": {"op": ["constant"]},
            "feeds": {"op": ["select"]},
        }],
    }  # fmt: skip


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n"),
        CLEAN.replace('"compare"', '" Compare "').replace('"stored-rule"', '"Stored-Rule "'),
        CLEAN.replace("evidence", "Evidence").replace("[[rule", "[[RULE").replace("name", "NAME"),
        CLEAN.replace(">=0.4.30,<0.6", " >= 0.4.30 , < 0.6 "),
    ],
    ids=["bom", "crlf", "trailing spaces", "words", "keys", "spaced range"],
)
def test_a_file_as_people_save_it_gives_the_clean_result(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("symptom", "symtom", "unknown key 'symtom'; the nearest valid one is 'symptom'"),
        ('"bool"', '"bfloat"', "unknown dtype 'bfloat'; the nearest valid one is 'bfloat16'"),
        ('"abs"', '"convrt"', "unknown op 'convrt'; the nearest valid one is 'convert'"),
        ("operand-barrier", "widn", "unknown remedy 'widn'; the nearest valid one is 'widen'"),
        ("operand_count", "paddin", "the nearest valid one is 'padding'"),
        ('"aarch64"', '"arm64"', "the nearest valid one is 'aarch64'"),
        (">=0.4.30,<0.6", "~=0.4", "bad range '~=0.4'; write it like"),
        (">=0.4.30,<0.6", ">=0.6,<0.5", "nothing is in it"),
        ('"0.7.0" }', "0.7 }", "versions: expected a quoted string"),
        ("virtual = false", 'virtual = "no"', "expected true or false"),
        ('op = "compare"', "op = []", "the list is empty"),
        ('op = "compare"\n', "", "the key 'op' is missing"),
        ('"operand-barrier", operands = [0]', '"keep-nan"', "cannot handle 'compare'"),
        ("tier", 'TIER = "exact"\ntier', "'tier' is given twice"),
        ("feeds = {", "feeds = {" + "feeds = {" * 9 + "}" * 9 + ",", "at most 8 deep"),
    ],
)
def test_a_mistake_names_the_file_the_rule_and_the_cause(read, right, wrong, complaint):
    with pytest.raises(SafecastError, match=r"mine\.toml: rule 'stored-rule': ") as raised:
        read(CLEAN.replace(right, wrong))
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("format = 2\nnew_key = 1", "has format 2; this safecast reads up to 1"),
        ("", "the key 'format' is missing"),
        ("format = = 1", "not valid TOML.*line 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than the limit of 2 MiB"),
        ("format" + ".a" * 120_000 + " = 1", "a dotted key has more than 64 parts"),
        (CLEAN + CLEAN.partition('"jax"')[2], "has the same id"),
    ],
    ids=["newer", "empty", "syntax", "utf-16", "too large", "long key", "twice"],
)
def test_an_unusable_file_is_refused_with_the_cause(read, content, complaint):
    with pytest.raises(SafecastError, match=rf"mine\.toml: .*{complaint}"):
        read(content)


def test_a_range_keeps_only_its_tightest_clauses():
    long = Range.of_numbers(",".join(f">={n},!={n + 1},<{10**6 - n}" for n in range(20_000)))
    assert len(long.clauses) == 2
    assert [n in long for n in (19_999, 20_000, 20_001, 980_001)] == [False, False, True, False]


def test_infinity_is_a_number_and_a_date_can_be_shown(read):
    text = CLEAN.replace("operand_count = 2", 'value = "inf"').replace("[[1.5]]", "[[2026-01-01]]")
    (rule,) = json.loads(json.dumps(read(text)))
    assert rule["match"][0]["attrs"]["value"] == "inf"
    assert rule["probe"][0]["expect"] == [["2026-01-01"]]


def test_a_users_folder_overrides_shipped_rules_by_id(write):
    path = write("mine/RULES.TOML", CLEAN.replace("stored-rule", "sve-bf16-convert"))
    write("mine/._RULES.toml", "not TOML")
    shipped, merged = table.load(vocabularies()), table.load(vocabularies(), [path.parent])
    assert merged.rules.keys() == shipped.rules.keys()
    assert merged.rules["sve-bf16-convert"].symptom == "Something goes wrong."


def test_one_id_in_two_files_of_a_folder_is_ambiguous(write):
    write("mine/a.toml", CLEAN)
    folder = write("mine/b.toml", CLEAN).parent
    with pytest.raises(SafecastError, match=r"b\.toml: rule 'stored-rule': .*a\.toml has the same"):
        table.load(vocabularies(), [folder])


@pytest.mark.parametrize(
    ("version", "inside"),
    [
        ("0.4.9", False),
        ("0.4.30", True),
        ("0.5.3.dev1+abc", True),
        ("0.6", False),
        ("0.10.0", False),
    ],
)
def test_versions_compare_by_number(version, inside):
    assert Range.of_versions(">=0.4.30,<0.6.0").holds(parse_version(version)) is inside


def test_the_published_schema_is_current_and_fits_the_shipped_rules():
    schema = json.loads((ROOT / "docs" / "rule.schema.json").read_text())
    assert schema == json_schema(vocabularies()), "run: safecast rules schema"
    validator = jsonschema.Draft7Validator(schema)
    for path in [*SHIPPED.glob("*.toml"), STORED]:
        validator.validate(tomllib.loads(path.read_text()))
    assert not validator.is_valid(tomllib.loads(CLEAN.replace('"abs"', '"abz"')))
