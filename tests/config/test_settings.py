import codecs
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support import make_plan
from zoo import ZooError
from zoo.config.parsing import (
    SettingsSource,
    format_setting_value,
    format_yaml,
    merge_settings,
    parse_assignments,
    parse_literal,
    parse_yaml,
)
from zoo.plugin import Schedule
from zoo_td3 import Td3Settings

CANONICAL = "learning_rate: 0.001\nsteps: 100000\nhidden: [32, 32]\nnormalize_rewards: true\n"
HYPOTHESIS_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def read_settings(contents):
    Path("mine.yaml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return make_plan("td3", "Pendulum-v1", "mine.yaml").settings


@pytest.mark.parametrize(
    "contents",
    [
        codecs.BOM_UTF8 + CANONICAL.encode(),
        CANONICAL.encode("utf-16"),
        CANONICAL.replace("\n", "\r\n"),
        CANONICAL.replace("\n", "\r"),
        CANONICAL.replace(" ", "\N{NO-BREAK SPACE}"),
        "---\n# Réglages d'essai\n" + CANONICAL.replace("\n", "  # naïve\n") + "\n\n",
        CANONICAL.replace("0.001", "1e-3").replace("100000", "1e5"),
        CANONICAL.replace("0.001", "'0.001'").replace("100000", '"100_000"').replace("true", "yes"),
        CANONICAL.replace("100000", "100k").replace(" [32, 32]", "\n  - 32\n  - 32").replace("steps", "Steps").rstrip(),
        '{"learning_rate": 1e-3, "steps": 100000.0, "hidden": [32, 32], "normalize_rewards": true}',
    ],
)
def test_encoding_and_syntax_variants_parse_equally(contents):
    assert read_settings(contents) == read_settings(CANONICAL)


@pytest.mark.parametrize("contents", ["", "\n", "# nothing yet\n", "---\n"])
def test_empty_file_changes_nothing(contents):
    assert read_settings(contents) == make_plan("td3", "Pendulum-v1").settings


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("gamma: 0.9\ngamma: 0.8", "line 2: the key 'gamma' is repeated"),
        ("gamma: 0.9\nGamma: 0.8", "the key 'gamma' is repeated"),
        ("gama: 0.9", "Unknown setting 'gama'. Did you mean 'gamma'"),
        ("gamma: 1.5", "gamma is '1.5': it should be less than or equal to 1"),
        ("gamma: 0,9", "gamma is '0,9': it should be a valid number"),
        ("gamma: .nan", "gamma is"),
        ("gamma: nan", "gamma is 'nan'"),
        ("gamma:", "gamma is ''"),
        ("hidden:", "hidden is ''"),
        ("steps: 1.5", "whole number"),
        ("steps: 1e999999999", "too large"),
        ("steps: nan", "whole number"),
        ("hidden: [64, 0]", "hidden is"),
        ("hidden: [1e9]", "less than or equal to 16384"),
        ("learning_rate: -1", "at least 0"),
        ("learning_rate: lin_1e-3", "a schedule such as"),
        ("gamma:0.9", "a space after the colon"),
        ("gamma: 0.9\n\tsteps: 1", "line 2"),
        ("# café\ngamma: 0.9".encode("cp1252"), "Save it as UTF-8"),
        ("hidden: " + "[" * 5000, "levels of nesting"),
        ("#" * 2**19, "too large"),
        ("gamma: !!python/object/apply:os.getpid []", "gamma is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_error_names_file(contents, message):
    with pytest.raises(ZooError, match=f"^mine.yaml.*{message}"):
        read_settings(contents)


def test_source_precedence():
    merged = make_plan("td3", "Pendulum-v1", {"gamma": 0.5, "noise": 0.3}, noise=0.4).settings
    assert (merged.policy_delay, merged.hidden, merged.gamma, merged.noise.start) == (2, (64, 64), 0.5, 0.4)


def test_every_setting_has_help():
    assert all(field.description.endswith(".") for field in Td3Settings.model_fields.values())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("7", 7),
        ("False", False),
        ("false", False),
        ("8x8", "8x8"),
        ("'7'", "7"),
        ("[SF,FG]", ["SF", "FG"]),
    ],
)
def test_parse_literal_infers_type(text, value):
    assert (parse_literal(text), type(parse_literal(text))) == (value, type(value))


rates = st.floats(0, 10)
valid_settings = st.fixed_dictionaries(
    {},
    optional={
        "steps": st.integers(1, 2**62),
        "gamma": st.floats(0, 1),
        "goal": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "hidden": st.lists(st.integers(1, 4096), max_size=4),
        "learning_rate": rates | st.builds(Schedule, rates, rates, st.floats(1e-6, 1)),
        "eval_every": st.none() | st.integers(0, 10**9),
        "encoder": st.sampled_from([None, "no", "1e3", "é: #"]),
        "action_mask": st.booleans(),
    },
)


@HYPOTHESIS_SETTINGS
@given(valid_settings)
def test_settings_round_trip_through_yaml_and_assignments(values):
    original = merge_settings(Td3Settings, [SettingsSource("test", values)])
    dumped = original.model_dump(mode="json")
    for parsed in (
        parse_yaml(format_yaml(dumped), "test"),
        yaml.safe_load(format_yaml(dumped)),
        parse_assignments(f"{name}={format_setting_value(value)}" for name, value in dumped.items()),
    ):
        assert merge_settings(Td3Settings, [SettingsSource("test", parsed)]).model_dump(mode="json") == dumped


@HYPOTHESIS_SETTINGS
@given(st.sampled_from(list(Td3Settings.model_fields)), st.text(max_size=12) | st.text("[]{}-1e.,:k@'&*!", max_size=8))
def test_arbitrary_value_is_accepted_or_named_in_error(name, text):
    try:
        merged = merge_settings(Td3Settings, [SettingsSource("--set", parse_assignments([f"{name}={text}"]))])
    except ZooError as error:
        assert name in str(error)
    else:
        assert merge_settings(Td3Settings, [SettingsSource("again", merged.model_dump())]) == merged


def test_delayed_schedule_holds_its_start_value():
    schedule = Schedule.parse("1..3@0.5..0.75")
    assert [schedule.at(progress) for progress in (0, 0.5, 0.625, 0.75, 1)] == [1, 1, 2, 3, 3]
    assert Schedule.parse(schedule.serialize()) == schedule


@pytest.mark.parametrize("interval", ["0.5..0.5", "0.7..0.2", "-1..1", "nan..1", "..1", "0.5..", "0..2"])
def test_invalid_schedule_interval_is_rejected(interval):
    with pytest.raises(ValueError, match="should"):
        Schedule.parse(f"0..1@{interval}")
