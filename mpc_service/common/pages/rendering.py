"""Sets up Jinja, so that every value in a template is escaped."""

import base64
from datetime import UTC, datetime

import jinja2

from mpc_service.common.pace import time_text


def templates(*packages: str) -> jinja2.Environment:
    """Return an environment that finds the templates of `packages` and then the shared ones."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in (*packages, __package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"image": _image, "moment": _moment, "count": "{:,}".format, "short": "{:.4g}".format}
    environment.filters["time_text"] = time_text
    environment.globals["zip"] = zip
    return environment


def _image(svg: str) -> str:
    """Return an SVG as a data URL. Shown as an image, it can run nothing and load nothing."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _moment(time: datetime | float) -> str:
    """Format a time in UTC, or seconds since 1970, to the minute."""
    if not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC)
    return f"{time:%Y-%m-%d %H:%M} UTC"
