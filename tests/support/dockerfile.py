"""A minimal Dockerfile parser for the deployment tests."""

import shlex
from string import Template


def parse_instructions(dockerfile):
    """Return the (keyword, arguments) pairs of the instructions in `dockerfile`, with continuation lines joined."""
    lines = [line for line in dockerfile.read_text().splitlines() if line and not line.startswith("#")]
    return [tuple(line.split(maxsplit=1)) for line in "\n".join(lines).replace("\\\n", "").splitlines()]


def list_copy_sources(instructions):
    """Return the build context paths that the COPY instructions among `instructions` read."""
    return [
        argument
        for keyword, arguments in instructions
        if keyword == "COPY" and "--from=" not in arguments
        for argument in arguments.split()[:-1]
        if not argument.startswith("--")
    ]


def compute_image_environment(dockerfile, base_environments):
    """Return the environment of the last stage of `dockerfile`. `base_environments` maps base images to variables."""
    env = {}
    for keyword, arguments in parse_instructions(dockerfile):
        if keyword == "FROM":
            env = dict(base_environments[arguments.split()[0]])
        elif keyword == "ENV":
            assignments = (argument.split("=", 1) for argument in shlex.split(arguments))
            env |= {name: Template(value).substitute(env) for name, value in assignments}
    return env
