"""The progress bar of the command line and the SDK, for terminals and notebooks."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from rich import progress as rich_progress
from rich.console import Console

from markprobe.calls import ProgressCallback
from markprobe.escaping import escape_control_characters
from markprobe.results import Progress

NOTEBOOK_REFRESH_INTERVAL_SECONDS = 0.2

_terminal_lock = threading.Lock()
"""Held while a bar is displayed, since concurrent bars would overwrite each other's terminal line."""


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that updates a transient bar. Nothing is written outside a notebook unless stderr is a TTY."""
    console = Console(stderr=True)
    progress_bar = rich_progress.Progress(
        rich_progress.SpinnerColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,  # Otherwise the calling program's piped output would move to stderr.
    )
    progress_bar.add_task("Opening the target", total=None)
    if console.is_jupyter:
        with _display_in_notebook(progress_bar) as on_progress:
            yield on_progress
    elif sys.stderr and sys.stderr.isatty() and _terminal_lock.acquire(blocking=False):
        try:
            with progress_bar:
                yield partial(_update_bar, progress_bar)
        finally:
            _terminal_lock.release()
    else:
        yield lambda _: None


def call_with_progress(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `function` with a progress bar as `on_progress`, unless `options` has that keyword or sets `dry_run`."""
    if "on_progress" in options or options.get("dry_run"):
        return function(*arguments, **options)
    with show_progress_bar() as on_progress:
        return function(*arguments, on_progress=on_progress, **options)


def _update_bar(progress_bar: rich_progress.Progress, progress: Progress) -> None:
    [task] = progress_bar.tasks
    description = escape_control_characters(f"{progress.id} {progress.experiment}")
    progress_bar.update(task.id, description=description, completed=progress.done, total=progress.planned or None)
    task.finished_time = None  # `completed == total` ends only a round, so the timer must not stop.


@contextmanager
def _display_in_notebook(progress_bar: rich_progress.Progress) -> Iterator[ProgressCallback]:
    """Use an IPython display handle, since Rich's own notebook display requires ipywidgets."""
    display_handle = import_module("IPython.display").display(
        progress_bar.make_tasks_table(progress_bar.tasks), display_id=True
    )
    next_refresh_time = 0.0

    def update_display(progress: Progress) -> None:
        nonlocal next_refresh_time
        _update_bar(progress_bar, progress)
        if progress.done in (0, progress.planned) or time.monotonic() >= next_refresh_time:
            display_handle.update(progress_bar.make_tasks_table(progress_bar.tasks))
            next_refresh_time = time.monotonic() + NOTEBOOK_REFRESH_INTERVAL_SECONDS

    try:
        yield update_display
    finally:
        display_handle.update({"text/plain": ""}, raw=True)
