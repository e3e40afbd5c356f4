"""Extensions of Typer's parser: option groups, and the rejection of repeated options."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, get_args, get_origin, override

from typer import Option
from typer.core import TyperCommand, TyperOption


@dataclass(frozen=True)
class OptionGroup:
    """Marks a command's parameter, `Annotated[SomeTypedDict, OptionGroup()]`, as one option per key.

    The command receives a dict of the options that the user gave.

    Attributes:
        omitted: The keys that the command has no option for.
        ignored: The keys whose options are accepted, hidden from the help, and discarded.
    """

    omitted: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def iter_parameters(self, typed_dict: type) -> Iterator[inspect.Parameter]:
        for name, annotation in typed_dict.__annotations__.items():
            if name in self.ignored:
                annotation = Annotated[get_args(annotation)[0], Option(hidden=True)]
            if name not in self.omitted:
                yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with a signature in which the options of each `OptionGroup` replace its parameter."""
    parameters: list[inspect.Parameter] = []
    group_keys: dict[str, list[str]] = {}
    own_names: list[str] = []
    for name, parameter in inspect.signature(command).parameters.items():
        match get_args(parameter.annotation) if get_origin(parameter.annotation) is Annotated else ():
            case (typed_dict, OptionGroup() as group):
                members = list(group.iter_parameters(typed_dict))
                group_keys[name] = [member.name for member in members if member.name not in group.ignored]
                parameters += members
            case _:
                own_names.append(name)
                parameters.append(parameter)

    @wraps(command)
    def run_command(**values: object) -> None:
        groups = {name: {k: values[k] for k in keys if values[k] is not None} for name, keys in group_keys.items()}
        command(**{name: values[name] for name in own_names}, **groups)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


class StrictCommand(TyperCommand):
    """A command that rejects a repeated single-valued option, where the parser would keep the last value."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(occurrences).items():
            if count == 1 or not isinstance(option, TyperOption) or option.multiple:
                continue
            if option.secondary_opts or not option.is_flag:
                names = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} was given {count} times, but takes one value. Give it once.")
        return super().parse_args(ctx, args)
