"""Register every setting with pytest, as a config key and an option, and read their values."""

from argparse import Namespace

import pytest

from pytest_leakage.config.settings import (
    FLAGS,
    SETTINGS,
    Settings,
    SettingValue,
    parse_file_value,
    to_option_name,
)
from pytest_leakage.errors import UsageError, suggest_name


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("leakage", "fairness gates (pytest-leakage)")
    for name, setting in SETTINGS.items():
        text = setting.help + (f" (default: {setting.default})" if setting.default else "")
        # Without dest, pytest compares each option with every other one.
        key = f"leakage_{name}"
        group.addoption(to_option_name(name), dest=key, metavar=setting.metavar, help=text)
        parser.addini(key, text, type=setting.type, default=None)
    for name, text in FLAGS.items():
        group.addoption(
            to_option_name(name), dest=f"leakage_{name}", action="store_true", help=text
        )


def get_option(options: Namespace, name: str) -> str | None:
    return getattr(options, f"leakage_{name}", None)


def read_settings(config: pytest.Config, options: Namespace) -> Settings:
    """Read each setting from the command line, else from the config file."""
    file_directory = config.inipath.parent if config.inipath else config.rootpath
    values = {}
    for name in SETTINGS:
        if (text := get_option(options, name)) is not None:
            values[name] = SettingValue(text, config.invocation_params.dir, is_option=True)
        # Not getini, which cannot accept both a string and a list for one key.
        elif (entry := config._inicfg.get(f"leakage_{name}")) and entry.value != "":
            values[name] = parse_file_value(name, entry.value, file_directory)
    flags = frozenset(name for name in FLAGS if get_option(options, name))
    return Settings(values, flags, config.rootpath)


def validate_setting_names(config: pytest.Config) -> None:
    """Reject a misspelt setting. pytest only warns, and a warning can be filtered out."""
    for name in sorted(config._get_unknown_ini_keys()):
        if (flag := name.removeprefix("leakage_")) in FLAGS and flag != name:
            raise UsageError(f"{name} is not a setting. Add {to_option_name(flag)} to addopts.")
        if name.startswith("leakage"):
            known = [f"leakage_{setting}" for setting in SETTINGS]
            raise UsageError(f"there is no setting {name!r}. {suggest_name(name, known)}")
