"""Shared parts of the subcommands: common options, help sections, and error formatting."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.logs import message_formatter
from keras_ensemblekit.utils.references import is_file_reference, parse_reference

PATH = click.Path(path_type=Path, readable=False)
POSITIVE_INTEGER = click.IntRange(min=1)
MAIN_SECTION = "Options"
_REFERENCE_SYNTAX = "file.py:name"
# Messages name a Python keyword as `name` or `name=value`, between backticks.
_KEYWORD = re.compile(r"`(\w+)(?:=([^`]*))?`")

type Decorator = Callable[[Any], Any]


class Option(click.Option):
    """An option that `--help` lists under `section`."""

    def __init__(self, *args: Any, section: str = MAIN_SECTION, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


def option(*names: str, section: str = MAIN_SECTION, **settings: Any) -> Decorator:
    """`click.option` with a help section.

    Give the parameter the name of its Python keyword, so that messages can substitute the flag.
    """
    return click.option(*names, cls=Option, section=section, **settings)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the given options in order."""

    def add_options(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return add_options


force_option = option("--force", "overwrite", is_flag=True, help="Replace existing output.")
device_option = option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu", "tpu"]),
    default="auto",
    section="Devices",
    help="Device type. auto selects a TPU, then GPUs, then the CPU.",
)


def augment_option(*preset_names: str, **settings: Any) -> Decorator:
    """Return the `--augment` option, which takes one of `preset_names` or a file reference."""

    def check_value(
        context: click.Context, parameter: click.Parameter, value: str | None
    ) -> str | None:
        if value is None:
            return None
        if is_file_reference(value):
            try:
                parse_reference(value)
            except InputError as error:
                raise click.BadParameter(str(error)) from error
            return value
        return click.Choice([*preset_names, _REFERENCE_SYNTAX]).convert(value, parameter, context)

    help_text = (
        f"Augmentation: {', '.join(preset_names)}, or a user-defined layer or function as "
        f"{_REFERENCE_SYNTAX}."
    )
    return option(
        "--augment",
        "augmentation",
        metavar="NAME",
        callback=check_value,
        help=help_text,
        **settings,
    )


class Command(click.Command):
    """A subcommand that groups its options in `--help`, and reports input errors in one line."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(context):
            if record := parameter.get_help_record(context):
                sections[getattr(parameter, "section", MAIN_SECTION)].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def invoke(self, context: click.Context) -> Any:
        token = message_formatter.set(self.replace_keywords)
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (InputError, OSError, MemoryError) as error:
            message = self.replace_keywords(str(error)) or "Out of memory."
            raise click.ClickException(message) from error
        finally:
            message_formatter.reset(token)

    def replace_keywords(self, message: str) -> str:
        """Replace the Python keywords in `message` with this command's flags."""
        options = [parameter for parameter in self.params if isinstance(parameter, click.Option)]
        flags = {option.name: option.opts[0] for option in options}
        flags["import"] = "--import"  # Its Python counterpart is a statement.

        def format_flag(keyword: re.Match[str]) -> str:
            name, value = keyword.groups()
            if name not in flags:
                return keyword[0]
            if value in (None, "True", "False"):
                return flags[name]
            return flags[name] + " " + value.strip("\"'")

        return _KEYWORD.sub(format_flag, message)
