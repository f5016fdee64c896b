"""Help output with options grouped in sections."""

from collections import defaultdict

import click

DEFAULT_SECTION = "Options"


class SectionedCommand(click.Command):
    """A command whose help groups options by their `section` attribute. `epilog` lists example command lines."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records_by_section = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                records_by_section[getattr(parameter, "section", DEFAULT_SECTION)].append(record)
        for section, records in records_by_section.items():
            with formatter.section(section):
                formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                formatter.write_text(f"\b\n{self.epilog}")
