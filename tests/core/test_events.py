"""Hooks are called as pluggy calls them, and no listener can stop a save."""

import pytest

import relume
from relume.plugin import Backend, FormatSpec, hookimpl, register


@pytest.fixture
def plug():
    undo = []

    def add(name, **hooks):
        plugin = type("Plugin", (), {key: staticmethod(hook) for key, hook in hooks.items()})
        undo.append(register(name, plugin))

    yield add
    for unregister in undo:
        unregister()


def test_listeners_come_in_pluggys_order(plug, path):
    heard = []
    marks = {"last": {"trylast": True}, "first": {"tryfirst": True}, "older": {}, "newer": {}}
    for name, mark in marks.items():
        plug(name, relume_save_started=hookimpl(lambda name=name: heard.append(name), **mark))
    relume.save(path, {})
    assert heard == ["first", "newer", "older", "last"]


@pytest.mark.parametrize("style", ["wrapper", "hookwrapper"])
def test_a_wrapper_runs_around_the_other_listeners(plug, path, style):
    heard = []

    def around(rank):
        heard.append("before")
        result = yield
        heard.append("after")
        return result

    plug("around", relume_save_started=hookimpl(around, **{style: True}))
    plug("inner", relume_save_started=hookimpl(lambda: heard.append("inner")))
    relume.save(path, {})
    assert heard == ["before", "inner", "after"]


def fails_before():
    raise RuntimeError("the dashboard is down")
    yield


def fails_after():
    yield
    raise RuntimeError("the dashboard is down")


def never_yields():
    yield from ()


@pytest.mark.parametrize("wrapper", [fails_before, fails_after, never_yields])
def test_a_wrapper_that_fails_stops_neither_the_others_nor_the_save(plug, path, caplog, wrapper):
    heard = []
    plug("faulty", relume_save_started=hookimpl(wrapper, wrapper=True))
    plug("sound", relume_save_started=hookimpl(lambda: heard.append(True)))
    relume.save(path, {"step": 1})
    assert heard and relume.load(path) == {"step": 1} and "'faulty' failed" in caplog.text


def declaring(name):
    return lambda: Backend(
        api=1, formats=(FormatSpec(name=name, factory=object, recognise=lambda _: 0),)
    )


def test_specname_declares_roles_and_listeners(plug, path):
    heard = []
    plug(
        "renamed",
        one=hookimpl(declaring("one"), specname="relume_backend"),
        two=hookimpl(declaring("two"), specname="relume_backend"),
        note=hookimpl(lambda path: heard.append(path), specname="relume_save_committed"),
    )
    relume.save(path, {})
    assert {spec.name for spec in relume.backends()["renamed"].formats} == {"one", "two"}
    assert heard == [str(path)]


def test_the_declaration_needs_no_decorator(plug):
    plug("bare", relume_backend=declaring("zip"))
    assert [spec.name for spec in relume.backends()["bare"].formats] == ["zip"]
