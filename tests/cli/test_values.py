"""What `--set` and `settings=` make of values."""

import functools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forge
from forge import InputError
from forge.blade.lib import stored_config
from forge.cli import main
from forge.trinity import Config
from forge.trinity.runs.folder import open_config


def typed(pair):
    with main.commands["train"].make_context("train", ["--set", pair]) as context:
        return Config().updated(context.params["settings"]).using()


def nested(depth, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


MEANT = {
    **{"FALSE": False, "tRuE": True, "False": False, ".5": 0.5, "-.5": -0.5, "5.": 5.0, "0": 0},
    **{"1e-3": 0.001, "+1.E2": 100.0, "1_000": 1000, "0X1F": 31, "-Infinity": -math.inf},
    "\N{MINUS SIGN}2": -2,
    "[True,False]": [True, False],
    "[a,1]": ["a", 1],
    "( 1, .5, )": (1, 0.5),
    "(1,)": (1,),
    "None": None,
    "[1, null]": [1, None],
    "{1: 2}": {1: 2},
    "()": (),
    "[[1, TRUE], (a b, 'c,d'), []]": [[1, True], ("a b", "c,d"), []],
    "{'a': (1, 2), b = {\"c\": FALSE}}": {"a": (1, 2), "b": {"c": False}},
    "{a.b = 1}": {"a": {"b": 1}},
    "['007', \"None\", True]": ["007", "None", True],
    "'FALSE'": "FALSE",
    r'"C:\data"': r"C:\data",
    r"'it\'s'": "it's",
    **{word: word for word in ("rgb_array", "4x4", "a,b", "", "{id}.txt", "(a|b)*", "1.2.3")},
}


@pytest.mark.parametrize("text", MEANT)
def test_a_value_is_what_was_meant(text, caplog):
    assert repr(typed(f"env.kwargs.x={text}").env.kwargs["x"]) == repr(MEANT[text])
    assert not caplog.text


def test_a_table_adds_to_the_one_that_is_there():
    config = typed("env.kwargs.x={a: {b: 1}}").updated({"env.kwargs.x": {"a": {"c.d": {}}}})
    assert config.env.kwargs == {"x": {"a": {"b": 1, "c.d": {}}}}


WORDS = st.text("abc. ,:=[]{}()'#", max_size=5)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(WORDS, inner, max_size=3)
    ),
    max_leaves=6,
)


@given(PLAIN)
def test_what_python_prints_is_read_back(value):
    assert repr(typed(f"env.kwargs.x={value!r}").env.kwargs["x"]) == repr(value)


AMBIGUOUS = {
    "007": "leading zeros",
    "0,5": "Write a list as",
    "True,False": "Write a list as",
    "[1 2]": "Write a list as",
    "(1)": "list of one",
    "{a: 1, a: 2}": "'a' twice",
    "{1, 2}": "expected name: value",
    "[1, 2": "expected a comma or ]",
    "[1,,2]": "expected a value at character 4",
    "['a, b]": "closing quote",
    "[1], [2]": "nothing more",
    "1e999": "too large",
}


@pytest.mark.parametrize(("text", "cause"), AMBIGUOUS.items())
def test_an_ambiguous_value_is_refused(text, cause):
    with pytest.raises(InputError, match=f"env.kwargs.x.*{cause}"):
        typed(f"env.kwargs.x={text}")


@pytest.mark.parametrize(
    "text", ["[007, a (1).txt]", "('007', \"a (1).txt\")", '["007","a (1).txt",]']
)
def test_names_of_files_stay_text(text):
    assert typed(f"world.maps={text}").world.maps == ("007", "a (1).txt")


@pytest.mark.parametrize("name", ["NPOP", "optim.lr", "world.maps", "env.kwargs.x", "env.kwargs"])
def test_enormous_values_get_a_short_message(name):
    deep = [nested(5000), nested(100), nested(5000, lambda inner: {"a": inner}), loop := []]
    loop.append(loop)
    attempts = [(Config().updated, {name: value}) for value in (*deep, 10**5000, [10**5000])]
    attempts += [(typed, f"{name}={text}") for text in ("[" * 5000 + "]" * 5000, "(" * 5000)]
    attempts += [(typed, name + ".a" * 5000 + "=1")]
    attempts += [(typed, f"{name}={'9' * 5000}")] if name != "world.maps" else []
    for attempt, argument in attempts:
        with pytest.raises(InputError, match="nested too deeply|too large") as raised:
            attempt(argument)
        assert len(str(raised.value)) < 200


def test_enormous_arguments_are_refused_like_settings():
    with pytest.raises(InputError, match="ticks holds too large a number"):
        forge.evaluate("scripted:random", ticks=10**5000)
    with pytest.raises(InputError, match="env is nested too deeply"):
        Config(env={"kwargs": {"x": nested(5000)}})


def test_the_deepest_value_that_is_taken_can_be_read_back(tmp_path):
    config = Config(MODELDIR=tmp_path).updated({"env.kwargs.x": nested(29)})
    stored_config.write(tmp_path, config.stored())
    assert open_config(tmp_path) == config
    with pytest.raises(InputError, match="nested too deeply"):
        config.updated({"env.kwargs.x": nested(30)})
