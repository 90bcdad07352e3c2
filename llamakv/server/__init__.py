"""The HTTP server: OpenAI's and Anthropic's protocols over engines, as an ASGI app."""

from llamakv.core.errors import LlamaKVError


class MissingExtraError(LlamaKVError, ImportError):
    """The packages of the `server` extra are not installed."""


try:
    import prometheus_client  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise MissingExtraError(
        "Serving and http_client() need the server extra. In llamakv's folder, run: "
        "pip install '.[server]'"
    ) from error
else:
    from llamakv.server.app import create_app
    from llamakv.server.pool import ModelPool

__all__ = ["ModelPool", "create_app"]
