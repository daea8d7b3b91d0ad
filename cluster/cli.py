"""The `warmfleet` command."""

import inspect
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from warmfleet.cluster.commands.bench.command import bench
from warmfleet.cluster.commands.replay.command import replay
from warmfleet.cluster.commands.status import status
from warmfleet.cluster.commands.usage import usage
from warmfleet.cluster.serve_arguments import translate
from warmfleet.cluster.settings import Settings, SetupError, parse_settings, read_config_file
from warmfleet.cluster.vllm_settings import RENAMED

app = typer.Typer(
    help="Serves open language models from a fleet whose KV caches act as one.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class ServeCommand(TyperCommand):
    """Also takes the command line of `vllm serve`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, dropped = translate(args)
        if dropped:
            typer.echo(f"Ignoring vLLM's {', '.join(dict.fromkeys(dropped))}.", err=True)
        return super().parse_args(ctx, ours)


def serve(config: Path | None = None, **flags: Any) -> None:
    """Start Ray, Redis, the routers and the workers on this machine. Flags override --config."""
    from warmfleet.cluster.local import launch

    launch.serve(parse_settings(read_config_file(config) if config else {}, flags))


def _parameter(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag(name: str) -> inspect.Parameter:
    """Flags are plain text, so that `Settings` judges them as it judges a config file."""
    field = Settings.model_fields[name]
    if name == "model":
        return _parameter(name, str, typer.Argument(help=field.description, show_default=False))
    names = [name, *(theirs for theirs, ours in RENAMED.items() if ours == name)]
    flags = [f"--{spelling.replace('_', '-')}" for spelling in names]
    help_text, kind, metavar = field.description or "", str, "N"
    if get_origin(field.annotation) is Literal:
        metavar = "|".join(map(str, get_args(field.annotation)))
    elif not {int, float} & {field.annotation, *get_args(field.annotation)}:
        metavar = "TEXT"
    if field.default not in (None, [], {}):
        help_text += f" Default: {field.default}."
    if field.annotation is bool:
        return _parameter(
            name, bool, typer.Option(f"{flags[0]}/--no-{flags[0][2:]}", help=help_text)
        )
    option = typer.Option(*flags, help=help_text, metavar=metavar)
    return _parameter(name, list[str] if field.annotation == list[str] else kind, option)


_config = _parameter("config", Path, typer.Option(help="A YAML file of these same settings."))
serve.__signature__ = inspect.Signature([_config, *map(_flag, Settings.model_fields)])  # type: ignore[attr-defined]
serve.__annotations__ = {}
app.command(cls=ServeCommand)(serve)
for command in (status, usage, bench, replay):
    app.command()(command)


def main() -> None:
    try:
        app()
    except SetupError as error:
        sys.exit(f"warmfleet: {error}")
